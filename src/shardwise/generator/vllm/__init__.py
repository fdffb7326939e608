"""vLLM as the generator, and as a server that follows a publisher. Only `engine` imports without vLLM."""

NAME = "shardwise"  # of the plug-ins, the load format and the workers' method
