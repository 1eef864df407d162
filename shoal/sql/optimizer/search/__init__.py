"""The rule `indexes`: a scan's rows are picked while the query is planned, and only those are read."""
