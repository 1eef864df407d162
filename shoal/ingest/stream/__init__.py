"""Rows that arrive as a stream of bytes, described as Doris's Stream Load describes them."""
