"""Decoding what users have: delimited text, JSON, workbooks, Parquet, frames, and tables of a home."""
