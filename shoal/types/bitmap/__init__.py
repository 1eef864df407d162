"""The values of BITMAP columns."""
