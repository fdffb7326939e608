"""Episodes: a `Policy` that records exact tokens, the agents that use it, and the processes that they run in."""
