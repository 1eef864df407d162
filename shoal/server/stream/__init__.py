"""Stream Load: its headers, its formats, and committing what they hold."""
