"""What the driver and a reward worker exchange."""

import msgspec


class Form(msgspec.Struct, frozen=True):
    batched: bool  # one call takes a whole group
    concurrent: bool


class Task(msgspec.Struct, frozen=True):
    """One call of the function."""

    completions: list[str]
    tokens: list[tuple[int, ...]]
    answer: str | None
    row: str  # JSON, so that the function gets a copy with plain types
    source: str


class Score(msgspec.Struct, frozen=True):
    total: float
    parts: dict[str, float] = {}
    notes: dict[str, str] = {}  # what it returned that is not a number


class Outcome(msgspec.Struct, frozen=True):
    task: int
    scores: list[Score]
    failure: str | None = None
