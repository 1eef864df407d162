"""Materialized views as stored: what one is made of, computing its rows, and keeping it up with its table."""
