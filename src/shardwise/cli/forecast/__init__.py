"""`shardwise plan`: memory and sync traffic from a model's config alone."""
