"""Dictionaries that give each value a dense number, for good."""
