"""From the files that users have to bucketed, checksummed Parquet, and back."""
