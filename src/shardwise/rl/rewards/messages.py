"""What the driver and a reward worker exchange."""

from typing import Any

import msgspec

from shardwise.rl.records.arrays import Ids
from shardwise.rl.records.results import Score

__all__ = ["CallForm", "Completion", "Moment", "Outcome", "RewardCall", "RewardRow", "Score"]


class CallForm(msgspec.Struct, frozen=True):
    batched: bool  # one call takes a whole group
    concurrent: bool
    reads: frozenset[str] = frozenset()  # the fields of a `Completion` that it needs, beside the text


class RewardRow(msgspec.Struct, frozen=True):
    """What the samples of a group share. A worker is sent it once."""

    columns: str  # encoded, so that each call gets a copy of its own
    answer: str | None
    source: str


class Moment(msgspec.Struct, frozen=True):
    """Where the run stands."""

    finished: int = 0  # steps
    steps: int = 0
    steps_an_epoch: float = 1.0


class Completion(msgspec.Struct, frozen=True, eq=False):
    """One sample to score. What the function does not read is left out."""

    text: str
    tokens: Ids | None = None
    messages: list[dict[str, Any]] | None = None  # the conversation, which ends with this text
    state: dict[str, Any] | None = None  # of its environment, if that is of TRL's kind
    of_agent: bool = False  # it ends an episode, and is not the single reply to a prompt


class RewardCall(msgspec.Struct, frozen=True):
    """One call of the function."""

    number: int
    row: int  # its key
    completions: list[Completion]
    moment: Moment = Moment()


class Outcome(msgspec.Struct, frozen=True):
    task: int  # its number
    scores: list[Score]
    failure: str | None = None
