"""What column types mean (`dtypes`), and their values as Arrow's arrays (`arrow`) and as text."""
