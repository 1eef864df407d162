"""A team's experiments in one file: each with settings of its own, and all computed in shared scans."""
