"""What an index is, how it is built, and how its bytes are read."""
