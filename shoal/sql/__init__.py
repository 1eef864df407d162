"""SQL as users write it, checked before any of it reaches DuckDB."""
