"""What `import shoal` offers: a database, a connection to a server, and an A/B run."""
