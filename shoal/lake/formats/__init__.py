"""Each format turns its own metadata into one snapshot of a table: its columns, its files and their deletes."""
