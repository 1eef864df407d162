"""The A/B template: scan assignments, total each user's events, join by slot per bucket, and merge."""
