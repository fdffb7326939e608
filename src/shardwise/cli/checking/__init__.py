"""`shardwise check`: six things that must hold, tried on the user's own model, layout and hardware."""
