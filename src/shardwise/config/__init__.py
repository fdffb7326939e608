"""The config: its keys, how it is read, and its checks."""
