"""Materialized views in SQL: defining one, answering a query from one, and advising on new ones."""
