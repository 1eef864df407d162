"""SHOW statements, and EXPLAIN."""
