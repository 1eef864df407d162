"""From a snapshot to a table's rows."""
