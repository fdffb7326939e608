"""The run folder, and everything that a run reports."""
