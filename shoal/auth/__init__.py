"""Users, their passwords and their grants."""
