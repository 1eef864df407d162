"""Transactions that change no answer: merging small files, catching views up, and rebuilding a dictionary."""
