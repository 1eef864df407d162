"""The `shoal` command: one thin module for each subcommand. Heavy imports wait until one runs."""
