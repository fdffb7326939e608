"""Forwards to `shardwise.serving.server`."""

from shardwise.serving.server import Plugin

__all__ = ["Plugin"]
