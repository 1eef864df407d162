"""Decoded columns, kept on disk and mapped into memory."""
