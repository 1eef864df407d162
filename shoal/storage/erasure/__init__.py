"""Removes people from a home: finds them, writes their rows and keys out, and deletes what held those."""
