"""Move a model's state between layouts: load it, sync it, save it, restore it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwise.errors import (
    CheckpointError,
    DeadlineError,
    InputError,
    LayoutError,
    RunError,
    ShardwiseError,
    SyncError,
)

if TYPE_CHECKING:
    from shardwise.adapters.flat import flat_shards
    from shardwise.adapters.megatron import MegatronModel
    from shardwise.adapters.shard import BlockScaled, Shard
    from shardwise.checkpoint.load import load
    from shardwise.checkpoint.restore import restore
    from shardwise.checkpoint.save import save
    from shardwise.run.api import train
    from shardwise.sync.publisher import Publisher
    from shardwise.sync.subscriber import PullReport, Subscriber

__all__ = [
    "BlockScaled",
    "CheckpointError",
    "DeadlineError",
    "InputError",
    "LayoutError",
    "MegatronModel",
    "Publisher",
    "PullReport",
    "RunError",
    "Shard",
    "ShardwiseError",
    "Subscriber",
    "SyncError",
    "flat_shards",
    "load",
    "restore",
    "save",
    "train",
]

# Imported on first use, so that the command line answers without loading torch.
_HOMES = {
    "BlockScaled": "adapters.shard",
    "MegatronModel": "adapters.megatron",
    "Publisher": "sync.publisher",
    "PullReport": "sync.subscriber",
    "Shard": "adapters.shard",
    "Subscriber": "sync.subscriber",
    "flat_shards": "adapters.flat",
    "load": "checkpoint.load",
    "restore": "checkpoint.restore",
    "save": "checkpoint.save",
    "train": "run.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    return getattr(import_module(f"shardwise.{_HOMES[name]}"), name)
