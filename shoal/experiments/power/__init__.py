"""Before an experiment: how many users it needs, for how long, and how small an effect it can find."""
