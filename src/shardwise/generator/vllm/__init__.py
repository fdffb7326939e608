"""The former home of `shardwise.serving`."""
