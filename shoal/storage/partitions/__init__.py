"""Where a row belongs: its partition and its bucket."""
