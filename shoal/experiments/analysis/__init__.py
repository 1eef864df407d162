"""From the buckets' partial results to comparisons, health checks and verdicts."""
