"""Every error that shardwise raises, split by what the caller does next."""

from collections.abc import Sequence


class ShardwiseError(Exception):
    """The root of all our errors."""


class InputError(ShardwiseError, ValueError):
    """An argument, config, file or row is wrong: fix it and call again."""


class LayoutError(InputError):
    """The source cannot fill the target. Nothing was written."""


class CheckpointError(ShardwiseError, RuntimeError):
    """A checkpoint is damaged, or could not be written."""


class SyncError(ShardwiseError, RuntimeError):
    """A peer left or refused, or a lease was revoked. A later try may succeed."""


class DeadlineError(SyncError, TimeoutError):
    """A wait ran out of time."""


class RunError(ShardwiseError, RuntimeError):
    """A worker or a reward function failed during a training run."""


def listed(items: Sequence[object], most: int = 8) -> str:
    """Join items for a message, counting those that do not fit."""
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"
