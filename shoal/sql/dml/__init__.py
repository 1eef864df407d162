"""Statements that write rows: to tables, or to files."""
