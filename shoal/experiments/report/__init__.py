"""A run's result: as values, as text, as a page and as a table."""
