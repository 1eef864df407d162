"""A bucket's rows by user and then by time. The order depends on no query, and is kept in the cache."""
