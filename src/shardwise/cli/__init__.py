"""The command line. Heavy layers are imported inside each command, so `--help` and a typo are answered at once."""
