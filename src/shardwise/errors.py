"""Every error that shardwise raises, split by what the caller does next."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the layout core imports this module, and may not import os
    from os import PathLike

_SCHEME = r"(?:\w+::)*[A-Za-z][A-Za-z0-9+.-]*:"  # with fsspec's chains, as in `simplecache::s3:`


class ShardwiseError(Exception):
    """The root of all our errors."""


class InputError(ShardwiseError, ValueError):
    """An argument, config, file or row is wrong: fix it and call again."""


class LayoutError(InputError):
    """The source cannot fill the target. Nothing was written."""


class CheckpointError(ShardwiseError, RuntimeError):
    """A checkpoint is damaged, or could not be read or written."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's contents are wrong, so trying again will not help."""


class SyncError(ShardwiseError, RuntimeError):
    """A peer left or refused, or a lease was revoked. A later try may succeed."""


class DeadlineError(SyncError, TimeoutError):
    """A wait ran out of time."""


class RunError(ShardwiseError, RuntimeError):
    """A worker or a reward function failed during a training run."""


class LimitError(ShardwiseError, RuntimeError):
    """An episode asked for a reply past `agent.max_turns`, or with no room left in the context."""


class StoreError(ShardwiseError, OSError):
    """Object storage failed or refused a request. As with a file, each caller says what that means for its work."""

    def __init__(self, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.strerror = cause or message  # as a file's error has it, without the name


class MissingObjectError(StoreError, FileNotFoundError):
    """The store answered, and has no such object."""


class TruncatedObjectError(StoreError):
    """An object ends before the range that was asked for."""


def listed(items: Sequence[object], most: int = 8) -> str:
    """Join items for a message, counting those that do not fit."""
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def refuse_url(path: "str | PathLike[str]", name: str, allowed: str = "only a path is supported") -> None:
    """Raise if `path` is a URL, which would become a local folder such as `s3:`. `name` is its key or argument."""
    # A `Path` has already made one slash of the two.
    text, slashes = (path, "//") if isinstance(path, str) else (path.__fspath__(), "/")
    if re.match(_SCHEME + slashes, text):
        raise InputError(f"{name}: {path} is a URL, and {allowed}; mount the store, or copy the files")
