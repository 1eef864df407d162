"""Rules that change a plan and not its result. `rules.py` has their order."""
