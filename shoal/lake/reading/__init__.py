"""From a table's files to its live rows, through the home's cache."""
