"""Megatron Core's models and optimizers, in the terms of transformers.

Nothing here imports Megatron unless the caller already has.
"""

from shardwise.weights.adapters.megatron.model import MegatronModel

__all__ = ["MegatronModel"]
