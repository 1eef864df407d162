"""Pages that only read. Each shows what its user's grants would show in SQL, with no script and nothing to fetch."""
