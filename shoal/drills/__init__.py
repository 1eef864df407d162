"""Rehearsals of every failure that Shoal claims to survive, on a home made for the purpose or on a copy."""
