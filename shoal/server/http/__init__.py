"""The HTTP routes: Doris's, Shoal's own, the console and the metrics."""
