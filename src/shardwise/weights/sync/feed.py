"""What a Subscriber asks of the place that its versions come from: a live publisher, or object storage."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from shardwise.weights.adapters.describe import Description
from shardwise.weights.sync.messages import Stamp
from shardwise.weights.sync.rounds import Round


class Wanted(NamedTuple):
    """The arguments of a pull, and what the reader has already."""

    version: int | None
    exact: bool
    timeout: float
    holds: Stamp | None


class Arrival(NamedTuple):
    """What a pull brought. The fields after the first are those of a `PullReport`."""

    stamp: Stamp
    bytes: int
    seconds: float
    transport: str
    delta: bool
    verified: bool


class Feed(Protocol):
    """Its methods may be called from any thread, but never two at once."""

    def aim_at(self, description: Description, rounds: list[Round], budget: int) -> None:
        """Write to this memory from now on, with buffers of at most `budget` bytes."""

    def release_targets(self) -> None:
        """Let go of the rounds, and of every address in the reader's memory. `aim_at` comes before the next use."""

    def fetch(self, wanted: Wanted) -> Stamp:
        """Wait for a version, and keep as much of it as fits for the next pull. It writes no weight."""

    def pull(self, wanted: Wanted, begin_writing: Callable[[Stamp], None]) -> Arrival:
        """Wait for a version and write it, calling `begin_writing` with it once before the first write."""

    def close(self) -> None: ...
