"""Reading what users have: delimited text, JSON Lines, Parquet, frames, and tables of a home."""
