"""Evaluates a metric's expressions: over events, and over users' totals."""
