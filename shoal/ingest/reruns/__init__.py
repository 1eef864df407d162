"""Decides which rows of its files and frames a load still has to add."""
