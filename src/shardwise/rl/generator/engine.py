"""What the worker needs of an engine."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from shardwise.base.memory import MemoryUse
from shardwise.rl.records.rollout import Request, Rollout, Sampling
from shardwise.weights.sync.connection import Pulled

Finished = tuple[int, list[Rollout]]
"""The number of a request, and its samples."""


class Engine(Protocol):
    def pull(self, address: str, version: int, timeout: float) -> Pulled:
        """Take exactly that version on every rank, and renew whatever was derived from the weights."""

    def disconnect(self) -> None:
        """Let go of the publisher's memory."""

    def generate(self, requests: Sequence[Request], sampling: Sampling, version: int) -> Iterator[Finished]:
        """Each request, as soon as all its samples have ended."""

    def sleep(self) -> None:
        """Free the cache and the weights. This and the two ways of waking may be repeated."""

    def wake_weights(self) -> None: ...

    def wake_cache(self) -> None: ...

    def memory_holders(self) -> list[MemoryUse]: ...
