"""The arguments of `python -m verl.trainer.main_ppo`, as a shardwise config."""
