"""Move a model's state between layouts: load it, sync it, save it, restore it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwise.errors import (
    CheckpointError,
    DeadlineError,
    InputError,
    LayoutError,
    LimitError,
    RunError,
    ShardwiseError,
    SyncError,
)

if TYPE_CHECKING:
    from shardwise.rl.agents.policy import Policy
    from shardwise.rl.records.datum import Datum
    from shardwise.rl.records.trajectory import Span, Trajectory
    from shardwise.run.api import train
    from shardwise.run.session import Session
    from shardwise.weights.adapters.flat import flat_shards
    from shardwise.weights.adapters.megatron import MegatronModel
    from shardwise.weights.adapters.shard import BlockScaled, Shard
    from shardwise.weights.checkpoint.load import load
    from shardwise.weights.checkpoint.restore import restore
    from shardwise.weights.checkpoint.save import save
    from shardwise.weights.sync.publisher import Publisher
    from shardwise.weights.sync.subscriber import PullReport, Subscriber

__version__ = "0.1.0"

__all__ = [
    "BlockScaled",
    "CheckpointError",
    "Datum",
    "DeadlineError",
    "InputError",
    "LayoutError",
    "LimitError",
    "MegatronModel",
    "Policy",
    "Publisher",
    "PullReport",
    "RunError",
    "Session",
    "Shard",
    "ShardwiseError",
    "Span",
    "Subscriber",
    "SyncError",
    "Trajectory",
    "flat_shards",
    "load",
    "restore",
    "save",
    "train",
]

# Imported on first use, so that the command line answers without loading torch.
_HOMES = {
    "BlockScaled": "weights.adapters.shard",
    "MegatronModel": "weights.adapters.megatron",
    "Publisher": "weights.sync.publisher",
    "PullReport": "weights.sync.subscriber",
    "Shard": "weights.adapters.shard",
    "Subscriber": "weights.sync.subscriber",
    "flat_shards": "weights.adapters.flat",
    "load": "weights.checkpoint.load",
    "restore": "weights.checkpoint.restore",
    "save": "weights.checkpoint.save",
    "train": "run.api",
    "Datum": "rl.records.datum",
    "Policy": "rl.agents.policy",
    "Session": "run.session",
    "Span": "rl.records.trajectory",
    "Trajectory": "rl.records.trajectory",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    return getattr(import_module(f"shardwise.{_HOMES[name]}"), name)
