"""From text to words, and from a search string to the rows that match it."""
