"""Calls between the driver and a worker. Arguments are checked against the annotations of the method they reach."""

import signal
import sys
import traceback

import msgspec

from shardwise.base.memory import Peak
from shardwise.base.text import encodable
from shardwise.base.wire import Message
from shardwise.errors import RunError, ShardwiseError

MAX_CALL_BYTES = 2**31
PREEMPTION_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
CONSTRUCT, SNAPSHOT = "__init__", "memory_snapshot"
BEAT_SECONDS = 0.5


class Call(Message, frozen=True, tag="Call"):
    id: int
    method: str
    arguments: dict[str, msgspec.Raw]


class Cancel(Message, frozen=True, tag="Cancel"):
    """Ends the call of an async method, which is still answered."""

    id: int


class Failure(msgspec.Struct, frozen=True):
    """One of our errors, on its way from a worker."""

    module: str
    kind: str
    text: str
    traceback: str

    @staticmethod
    def of(error: ShardwiseError, worker: str) -> "Failure":
        kind = next(each for each in type(error).__mro__ if _is_made_from_text(each))
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        where = f"raised in {worker}:\n{frames}" if frames else ""
        return Failure(kind.__module__, kind.__name__, encodable(str(error)), encodable(where))

    def error(self) -> ShardwiseError:
        """Of the same class, with the worker's traceback as a note."""
        kind = getattr(sys.modules.get(self.module), self.kind, None)
        error: ShardwiseError = kind(self.text) if kind and _is_made_from_text(kind) else RunError(self.text)
        if self.traceback:
            error.add_note(self.traceback)
        return error


def _is_made_from_text(kind: object) -> bool:
    """Whether it is an error class of this package that has no constructor of its own."""
    if not (isinstance(kind, type) and issubclass(kind, ShardwiseError) and kind.__module__.startswith("shardwise.")):
        return False
    return not hasattr(kind.__init__, "__code__")


class Item(Message, frozen=True, tag="Item"):
    """From a method that yields, ahead of its answer."""

    id: int
    value: msgspec.Raw
    peak: Peak  # since the worker last told it


class Answer(Message, frozen=True, tag="Answer"):
    id: int
    result: msgspec.Raw
    failure: Failure | None
    peak: Peak


class Beat(Message, frozen=True, tag="Beat"):
    """Tells a worker that is busy from one that is stopped or cut off."""


class Notice(Message, frozen=True, tag="Notice"):
    level: int
    text: str


class Signalled(Message, frozen=True, tag="Signalled"):
    number: int


ToWorker = Call | Cancel
FromWorker = Item | Answer | Beat | Notice | Signalled
