"""A home on disk: checkpoint images, start-up, readers beside a writer, and an operator's tools."""
