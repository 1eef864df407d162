"""A run's inputs: which column plays which part, and getting them into colocated tables."""
