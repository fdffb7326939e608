"""Forwards to `shardwise.config.schema`."""

from shardwise.config.schema import Key, as_yaml, flatten, keys, nest

__all__ = ["Key", "as_yaml", "flatten", "keys", "nest"]
