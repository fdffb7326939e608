"""Calls between the driver and a worker. Arguments are checked against the annotations of the method they reach."""

import signal

import msgspec

from shardwise.base.memory import Peak
from shardwise.base.wire import Message, Refusal

MAX_CALL_BYTES = 2**31
PREEMPTION_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
CONSTRUCT, SNAPSHOT = "__init__", "memory_snapshot"
BEAT_SECONDS = 0.5


class Call(Message, frozen=True, tag="Call"):
    method: str
    arguments: list[msgspec.Raw]


class Item(Message, frozen=True, tag="Item"):
    """From a method that yields, ahead of its answer."""

    value: msgspec.Raw


class Answer(Message, frozen=True, tag="Answer"):
    result: msgspec.Raw
    failure: Refusal | None
    peak: Peak  # during the call


class Beat(Message, frozen=True, tag="Beat"):
    """Tells a worker that is busy from one that is stopped or cut off."""


class Notice(Message, frozen=True, tag="Notice"):
    level: int
    text: str


class Signalled(Message, frozen=True, tag="Signalled"):
    number: int


FromWorker = Item | Answer | Beat | Notice | Signalled
