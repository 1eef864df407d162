"""A table file: Parquet with a checksum for every column chunk."""
