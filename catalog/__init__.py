"""Databases, tables, partitions, tablets, colocate groups and transactions, in arrays, and the path that commits."""
