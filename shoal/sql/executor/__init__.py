"""From a plan to rows: fragments, each one query on one DuckDB."""
