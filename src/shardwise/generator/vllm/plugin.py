"""Forwards to `shardwise.serving.plugin`."""

from shardwise.serving.plugin import register

__all__ = ["register"]
