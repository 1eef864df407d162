"""From a query to a plan: its tables in a snapshot, and its expressions with their types."""
