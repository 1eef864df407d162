"""From the buckets' moments to estimates, tests and verdicts."""
