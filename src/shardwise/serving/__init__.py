"""vLLM as the generator, and as a server that follows a publisher.

`checks`, `engine`, `environment`, `follower`, `gate` and `settings` import without vLLM.
"""

NAME = "shardwise"  # of the plug-ins, the load format and the workers' method
