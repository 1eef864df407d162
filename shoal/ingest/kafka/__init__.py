"""Routine Load: jobs that load tables from Kafka, each message exactly once."""
