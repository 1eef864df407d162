"""From a name to a table's metadata, and what the home keeps of each catalog."""
