"""What the worker needs of an engine."""

from typing import NamedTuple, Protocol

from shardwise.base.memory import MemoryUse
from shardwise.rl.generator.settings import GeneratorSetup
from shardwise.rl.records.arrays import Ids, Reals, as_ids
from shardwise.rl.records.choices import Experts, Nuclei
from shardwise.rl.records.requests import Request, StopReason
from shardwise.weights.adapters.shard import State
from shardwise.weights.sync.connection import Connection, Pulled

NO_TOKENS = as_ids([])


class Output(NamedTuple):
    """What an engine has sampled for a reply since it was added."""

    id: int
    tokens: Ids
    logprobs: Reals
    stop_reason: StopReason | None  # None if it was aborted before its end
    nuclei: Nuclei | None = None  # if its sampling keeps them
    experts: Experts | None = None  # that read the tokens from `first_to_report` up to the one before the last


def first_to_report(request: Request, begun: int) -> int:
    """The first token whose experts the caller lacks, for a reply that has `begun` tokens already."""
    known = len(request.prompt) + begun if begun else request.routed
    return max(known - 1, 0)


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

    def start_fetch(self, address: str, version: int, timeout: float) -> None:
        """Begin in the background what can be done for the pull of that version while it goes on sampling."""

    def has_fetched(self) -> bool:
        """Whether that has ended, on every rank."""

    def pull(self, address: str, version: int, timeout: float) -> Pulled:
        """Take exactly that version on every rank, and drop whatever came from other weights. It holds no replies."""

    def give_back_weights(self) -> None:
        """If it reads the trainer's own weights, stop until the next pull, so that they may change."""

    def disconnect(self) -> None:
        """Let go of the publisher's memory."""

    def sleep(self) -> None:
        """Free the cache and the weights. This and the two ways of waking may be repeated."""

    def wake_weights(self) -> None: ...

    def wake_cache(self) -> None: ...

    def memory_holders(self) -> list[MemoryUse]: ...


def connect(state: State, setup: GeneratorSetup) -> Connection:
    """The subscription of weights that lie in the worker's own process."""
    return Connection(
        state,
        name=setup.name,
        budget=setup.budget,
        transport=setup.transport,
        delta=setup.delta,
        relay=setup.relay,
        share=setup.shares,
    )
