"""Ordered, durable, checksummed records. Knows nothing of tables."""
