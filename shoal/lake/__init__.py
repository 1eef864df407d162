"""Tables that live elsewhere: Iceberg, Delta, Hudi and Hive. A catalog finds one, a format lists its files."""
