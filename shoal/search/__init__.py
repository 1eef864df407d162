"""Inverted and vector indexes, and the search of a table's rows with or without them. It knows no SQL and no files."""
