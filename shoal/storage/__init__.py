"""Tables as files: bucketed, checksummed Parquet, and all that reads and writes it."""
