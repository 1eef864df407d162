"""When work may start, and how it shares one machine's cores."""
