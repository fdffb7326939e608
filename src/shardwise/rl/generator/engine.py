"""What the worker needs of an engine."""

from typing import NamedTuple, Protocol

from shardwise.base.memory import MemoryUse
from shardwise.rl.records.arrays import Ids, Reals, as_ids
from shardwise.rl.records.requests import Request, StopReason
from shardwise.weights.sync.connection import Pulled

NO_TOKENS = as_ids([])


class Output(NamedTuple):
    """What an engine has sampled for a reply since it was added."""

    id: int
    tokens: Ids
    logprobs: Reals
    stop_reason: StopReason | None  # None if it was aborted before its end


class Engine(Protocol):
    @property
    def capacity(self) -> int:
        """How many replies it can decode at once, as far as it knows by now."""

    def add(self, id: int, request: Request, begun: Ids = NO_TOKENS, turn: int | None = None) -> None:
        """Queue a reply. Requests that follow each other with one `prompt` array have it read once.

        Args:
            begun: the tokens that the reply has already, and goes on from.
            turn: how many requests its episode has made before it; None if it is no part of an episode.
        """

    def abort(self, id: int) -> Output:
        """Take a reply out, with its tokens so far. It may turn out to have ended."""

    def step(self) -> list[Output]:
        """Do a short piece of work, and return the replies that have ended."""

    def queued(self) -> list[int]:
        """The replies that have not started."""

    def pull(self, address: str, version: int, timeout: float) -> Pulled:
        """Take exactly that version on every rank, and drop whatever came from other weights. It holds no replies."""

    def disconnect(self) -> None:
        """Let go of the publisher's memory."""

    def sleep(self) -> None:
        """Free the cache and the weights. This and the two ways of waking may be repeated."""

    def wake_weights(self) -> None: ...

    def wake_cache(self) -> None: ...

    def memory_holders(self) -> list[MemoryUse]: ...
