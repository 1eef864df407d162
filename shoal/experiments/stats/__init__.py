"""Estimates, tests and intervals, from moments and counts alone."""
