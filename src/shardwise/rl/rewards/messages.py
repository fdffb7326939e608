"""What the driver and a reward worker exchange."""

import msgspec


class CallForm(msgspec.Struct, frozen=True):
    batched: bool  # one call takes a whole group
    concurrent: bool


class SharedRow(msgspec.Struct, frozen=True):
    """What the samples of a group share. A worker is sent it once."""

    columns: str  # encoded, so that each call gets a copy of its own
    answer: str | None
    source: str


class Moment(msgspec.Struct, frozen=True):
    """Where the run stands."""

    finished: int = 0  # steps
    steps: int = 0
    steps_an_epoch: float = 1.0


class RewardCall(msgspec.Struct, frozen=True):
    """One call of the function."""

    number: int
    row: int  # its key
    completions: list[str]
    tokens: list[tuple[int, ...]]
    moment: Moment = Moment()


class Score(msgspec.Struct, frozen=True):
    total: float
    parts: dict[str, float] = {}
    notes: dict[str, str | None] = {}  # what it returned that is not a number; None for a part that has no value
    logged: dict[str, float] = {}  # through TRL's `log_metric`


class Outcome(msgspec.Struct, frozen=True):
    task: int  # its number
    scores: list[Score]
    failure: str | None = None
