"""SQL expressions: Doris's dialect and meaning, and the DuckDB that evaluates them. Knows nothing of stored tables."""
