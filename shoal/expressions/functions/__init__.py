"""Doris's functions: their names, their types, and how DuckDB computes each."""
