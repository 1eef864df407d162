"""SHOW statements and information_schema."""
