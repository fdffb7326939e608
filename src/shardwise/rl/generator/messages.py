"""What the driver and a replica tell each other about replies."""

from typing import Literal

import msgspec

from shardwise.rl.records.requests import Request, Response

Finishing = Literal["none", "begun", "all"]
"""Which of its replies a replica finishes when it is held. The others wait in it, with their tokens so far."""


class Siblings(msgspec.Struct, frozen=True):
    """Requests that differ only in their seeds, so that their prompt travels once."""

    request: Request
    seeds: dict[int, int]  # by the reply's id
    turn: int | None = None  # as for `Engine.add`


class Coming(msgspec.Struct, frozen=True):
    """A version that a replica is about to pull."""

    address: str
    version: int
    timeout: float


class News(msgspec.Struct, frozen=True):
    ended: dict[int, Response]  # by id
    capacity: int  # as `Engine.capacity`
