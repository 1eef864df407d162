"""What a run is asked to do: its options, its metrics and its config file."""
