"""Benchmarks and data generators. Not installed."""
