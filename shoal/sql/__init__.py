"""Doris SQL: statements, the planner and its rules, and running a plan on DuckDB."""
