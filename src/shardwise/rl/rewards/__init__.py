"""Built-in rewards, and the process that runs a user's own."""
