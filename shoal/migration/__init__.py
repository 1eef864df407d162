"""Brings a home of an earlier release up to date. No other code knows the earlier formats."""
