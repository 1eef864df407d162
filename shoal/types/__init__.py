"""Column types, and their values as Arrow arrays and as text."""
