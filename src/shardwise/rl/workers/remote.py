"""One worker as the driver sees it: an object in another process, whose methods are called with their own types."""

import itertools
import os
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

import msgspec

from shardwise.base import threads
from shardwise.base.memory import Peak
from shardwise.base.wire import Channel, ConnectionLostError
from shardwise.errors import DeadlineError
from shardwise.rl.workers import codec
from shardwise.rl.workers import messages as m

Worker = TypeVar("Worker")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


@dataclass(frozen=True)
class Spec:
    """How to start a worker's process."""

    name: str
    python: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    host: int = 0
    sharing: int = 1  # processes that use the host's cores at the same time
    vital: bool = False  # its loss ends every wait, and not only those for its own calls
    guarded: bool = False  # it runs a user's code, whose processes must end with it
    entry: str = ""  # module:Class, which `Workers.start` fills in


class Process(Protocol):
    channel: Channel

    def ending(self) -> str | None:
        """How it ended, or None while it runs."""

    def kill(self) -> None: ...


class Supervisor(Protocol):
    """What a remote tells of the messages that it receives."""

    changed: threading.Condition
    failures: threads.Failures

    def say(self, notice: m.Notice) -> None: ...

    def note_peak(self, peak: Peak) -> None: ...


@dataclass(eq=False)
class Pending(Generic[Result]):
    """A call that has been sent. `Workers` waits for it."""

    worker: "Remote[Any]"
    id: int
    method: str
    kind: Any  # of the result, or of each item
    items: deque[msgspec.Raw] = field(default_factory=deque)
    answer: m.Answer | None = None

    def done(self) -> bool:
        return self.answer is not None

    def raise_if_failed(self) -> None:
        if self.answer and self.answer.failure:
            raise self.answer.failure.error()

    def result(self) -> Result:
        """What the method returned, once it is done; or its error is raised."""
        assert self.answer
        self.raise_if_failed()
        result: Result = codec.decode(self.answer.result, self.kind)
        return result

    def take_items(self) -> Iterator[Result]:
        """What the method has yielded since last time."""
        while self.items:
            yield codec.decode(self.items.popleft(), self.kind)

    def cancel(self) -> None:
        """End the call of an async method. It is still answered, with an error unless it had finished."""
        self.worker.post(m.Cancel(self.id))


class Remote(Generic[Worker]):
    """Calls return at once, and start in the order sent. Those of async methods overlap, and end in any order."""

    started: Pending[None]  # the call that constructs the object

    def __init__(self, spec: Spec, process: Process, supervisor: Supervisor) -> None:
        self.name, self.vital, self.process = spec.name, spec.vital, process
        self.snapshot = ""  # of its memory, kept in case the kernel kills it
        self.heard, self.stopped = time.monotonic(), False
        self._supervisor, self._ids = supervisor, itertools.count()
        self._unanswered: dict[int, Pending[Any]] = {}
        self._sender = threads.Pool("call", 1, errors_to=supervisor.failures)  # a stopped worker must not block us
        self._receiver = threads.start("answers", self._receive, errors_to=supervisor.failures)

    @overload
    def call(
        self,
        method: Callable[Concatenate[Worker, Arguments], Coroutine[Any, Any, Result]],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Pending[Result]: ...

    @overload
    def call(
        self,
        method: Callable[Concatenate[Worker, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Pending[Result]: ...

    def call(self, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Pending[Any]:
        """Call a method of the worker's class, as in `remote.call(TrainerWorker.push, version)`."""
        types = codec.types_of(method)
        _, *given = types.signature.bind(None, *arguments, **keywords).arguments.items()
        return self.send(method.__name__, {name: codec.encode(value) for name, value in given}, types.result)

    def stream(
        self,
        method: Callable[Concatenate[Worker, Arguments], Iterator[Result] | AsyncIterator[Result]],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Pending[Result]:
        """Call a method that yields. Its items come from `Workers.stream`, or from `Pending.take_items`."""
        pending: Pending[Any] = self.call(method, *arguments, **keywords)
        return pending

    def send(self, method: str, arguments: dict[str, msgspec.Raw], kind: Any) -> Pending[Any]:
        with self._supervisor.changed:
            pending = Pending[Any](self, next(self._ids), method, kind)
            self._unanswered[pending.id] = pending
            self.post(m.Call(pending.id, method, arguments))
        return pending

    def post(self, message: m.ToWorker) -> None:
        """Queue a message for the worker."""
        with self._supervisor.changed:
            if not self.stopped:
                self._sender.submit(self._write, message)

    def stop(self) -> None:
        with self._supervisor.changed:
            self.stopped = True
        self.process.kill()
        self.process.channel.interrupt()
        self._sender.shutdown(cancel_futures=True)
        self._receiver.join(1)
        self.process.channel.close()

    def _write(self, message: m.ToWorker) -> None:
        try:
            self.process.channel.send(message)
        except (ConnectionLostError, DeadlineError):
            self.process.channel.interrupt()  # half a call has gone; `Workers` notices that the worker is lost

    def _receive(self) -> None:
        try:
            while True:
                message: m.FromWorker = self.process.channel.receive(m.FromWorker)
                self.heard = time.monotonic()
                if isinstance(message, m.Notice):
                    self._supervisor.say(message)
                elif isinstance(message, m.Signalled):
                    os.kill(os.getpid(), message.number)
                elif not isinstance(message, m.Beat):
                    self._deliver(message)
        except (ConnectionLostError, DeadlineError):
            return  # it has ended or stopped, which `Workers` notices

    def _deliver(self, message: m.Item | m.Answer) -> None:
        with self._supervisor.changed:
            self._supervisor.note_peak(message.peak)
            if isinstance(message, m.Item):
                self._unanswered[message.id].items.append(message.value)
            else:
                self._unanswered.pop(message.id).answer = message
            self._supervisor.changed.notify_all()
