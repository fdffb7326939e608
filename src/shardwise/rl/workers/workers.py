"""The driver's view of its workers, whatever launched them."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import msgspec

from shardwise.base import threads
from shardwise.base.memory import Peak
from shardwise.base.wire import Channel, ConnectionLostError
from shardwise.errors import DeadlineError, RunError, listed
from shardwise.rl.workers import messages as m

_POLL_SECONDS = 0.05
_SUSPECT_SECONDS = 10.0  # of silence, once something has gone wrong anyway
_SUSPENDED_SECONDS = 2.0  # between two polls: the driver itself stood still

Result = TypeVar("Result")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Spec:
    name: str
    entry: str  # module:Class
    python: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    host: int = 0
    sharing: int = 1  # processes that use the host's cores at the same time
    vital: bool = False  # its loss ends every wait, and not only those for its own calls
    guarded: bool = False  # it runs a user's code, whose processes must end with it


class Process(Protocol):
    channel: Channel

    def ending(self) -> str | None:
        """How it ended, or None while it runs."""

    def kill(self) -> None: ...


Launcher = Callable[[Spec], Process]


class WorkerLostError(RunError):
    """It died, or fell silent. Unlike after an error of its own, a new one may well succeed."""

    def __init__(self, worker: "Worker", how: str) -> None:
        hint = worker.snapshot and "SIGKILL" in how
        super().__init__(
            f"{worker.name} {how}" + (f"; if the system ran out of memory:\n{worker.snapshot}" if hint else "")
        )
        self.worker, self.summary = worker, f"{worker.name} {how}"


class LateError(RunError):
    pass


@dataclass(eq=False)
class Pending:
    worker: "Worker"
    method: str
    kind: Any  # of the result, or of each item
    items: deque[msgspec.Raw] = field(default_factory=deque)
    answer: m.Answer | None = None


class Worker:
    """Calls return at once, and are answered in order."""

    def __init__(
        self,
        spec: Spec,
        process: Process,
        changed: threading.Condition,
        say: Callable[[m.Notice], None],
        failures: threads.Failures,
    ) -> None:
        self.name, self.vital, self.process = spec.name, spec.vital, process
        self.snapshot = ""  # of its memory, kept in case the kernel kills it
        self.heard, self.stopped = time.monotonic(), False
        self._changed, self._say = changed, say
        self._unanswered: deque[Pending] = deque()
        self._sender = threads.Pool("call", 1, errors_to=failures)  # a stopped worker must not block the driver
        self._receiver = threads.start("answers", self._receive, errors_to=failures)

    def call(self, method: str, *arguments: object, returns: Any = None) -> Pending:
        call = m.Call(method, [msgspec.Raw(msgspec.msgpack.encode(argument)) for argument in arguments])
        with self._changed:
            self._unanswered.append(pending := Pending(self, method, returns))
            if not self.stopped:
                self._sender.submit(self._send, call)
        return pending

    def stop(self) -> None:
        with self._changed:
            self.stopped = True
        self.process.kill()
        self.process.channel.interrupt()
        self._sender.shutdown(cancel_futures=True)
        self._receiver.join(1)
        self.process.channel.close()

    def _send(self, call: m.Call) -> None:
        try:
            self.process.channel.send(call)
        except (ConnectionLostError, DeadlineError):
            self.process.channel.interrupt()  # half a call has gone; `Workers` notices that the worker is lost

    def _receive(self) -> None:
        try:
            while True:
                message: m.FromWorker = self.process.channel.receive(m.FromWorker)
                self.heard = time.monotonic()
                if isinstance(message, m.Notice):
                    self._say(message)
                elif isinstance(message, m.Signalled):
                    os.kill(os.getpid(), message.number)
                elif not isinstance(message, m.Beat):
                    with self._changed:
                        if isinstance(message, m.Item):
                            self._unanswered[0].items.append(message.value)
                        else:
                            self._unanswered.popleft().answer = message
                        self._changed.notify_all()
        except (ConnectionLostError, DeadlineError):
            return  # it has ended or stopped, which `Workers` notices


class Workers:
    """Every wait goes through here, so it has a deadline and ends when a worker that it depends on does."""

    def __init__(
        self, launcher: Launcher, timeout: float, silence: float, interruption: Callable[[], None] = lambda: None
    ) -> None:
        """`interruption` is called during waits, and may raise to end them."""
        self._launcher, self._timeout, self._silence, self._interruption = launcher, timeout, silence, interruption
        self._all: list[Worker] = []
        self._changed = threading.Condition()
        self._failures = threads.Failures(wake=self._wake)
        self._peak, self._said, self._closed = Peak(), set[str](), False

    def start(self, spec: Spec, *arguments: object) -> Pending:
        """The call that constructs it."""
        worker = Worker(spec, self._launcher(spec), self._changed, self._say, self._failures)
        self._all.append(worker)
        if self._closed:  # by another thread
            self.stop(worker)
        return worker.call(m.CONSTRUCT, *arguments)

    def stop(self, worker: Worker) -> None:
        with self._changed:
            if worker not in self._all:
                return
            self._all.remove(worker)
        worker.stop()

    def close(self) -> None:
        self._closed = True
        for worker in self._all[::-1]:
            self.stop(worker)

    def collect(self, calls: Sequence[Pending]) -> list[Any]:
        deque(self.stream(calls), maxlen=0)
        return [msgspec.msgpack.decode(call.answer.result, type=call.kind) for call in calls if call.answer]

    def stream(self, calls: Sequence[Pending], between_items: float | None = None) -> Iterator[tuple[Pending, Any]]:
        """Each item as it comes, until all calls are answered. The deadline is for all of it, or else for each item."""
        timeout, involved = between_items or self._timeout, [call.worker for call in calls]
        deadline = time.monotonic() + timeout

        def has_news() -> bool:
            answers = [call.answer for call in calls if call.answer]
            return len(answers) == len(calls) or any(call.items for call in calls) or any(a.failure for a in answers)

        for _ in self._polls(involved, has_news):
            answers = [call.answer for call in calls if call.answer]
            for call in calls:
                while call.items:
                    yield call, msgspec.msgpack.decode(call.items.popleft(), type=call.kind)
                    deadline = time.monotonic() + timeout if between_items else deadline
            if failure := next((answer.failure for answer in answers if answer.failure), None):
                self._raise_if_any_is_lost(involved)  # a rank's death can reach its peers before it reaches us
                raise failure.error()
            if len(answers) == len(calls):
                for answer in answers:
                    self._peak = self._peak.higher(answer.peak)
                return
            if time.monotonic() > deadline and (late := [call for call in calls if not call.answer]):
                if not between_items:
                    self._raise_if_any_is_lost(involved)
                names = listed([call.worker.name for call in late])
                raise LateError(f"{names} took over {timeout:g} s for {late[0].method} (launch.timeout)")

    def wait(self, future: "Future[Result]") -> Result:
        """For the work of another thread, whose own waits have deadlines."""
        future.add_done_callback(self._wake)
        for _ in self._polls([], future.done):
            if future.done():
                break
        return future.result()

    def snapshot_memory(self, workers: Sequence[Worker]) -> list[str]:
        snapshots: list[str] = self.collect([worker.call(m.SNAPSHOT, returns=str) for worker in workers])
        for worker, snapshot in zip(workers, snapshots, strict=True):
            worker.snapshot = snapshot
        return snapshots

    def take_peak(self) -> Peak:
        """The most that any one worker held during the calls collected since last time."""
        peak, self._peak = self._peak, Peak()
        return peak

    def _polls(self, involved: list[Worker], has_news: Callable[[], bool]) -> Iterator[None]:
        listening_since = polled = time.monotonic()
        while True:
            with self._changed:
                self._changed.wait_for(has_news, _POLL_SECONDS)
            yield
            self._interruption()
            if (now := time.monotonic()) - polled > _SUSPENDED_SECONDS:
                listening_since = now
            polled = now
            self._check(involved, listening_since, self._silence)

    def _check(self, involved: list[Worker], listening_since: float, silence: float) -> None:
        self._failures.check()
        if self._closed or any(worker.stopped for worker in involved):
            raise RunError("the workers have been stopped")
        for worker in self._watched(involved):
            if ending := worker.process.ending():
                raise WorkerLostError(worker, ending)
            if time.monotonic() - max(worker.heard, listening_since) > silence:
                raise WorkerLostError(worker, f"has been silent for {silence:g} s: it is stopped, or cut off")

    def _raise_if_any_is_lost(self, involved: list[Worker]) -> None:
        """Returns once all have been heard from."""
        now = time.monotonic()
        while any(worker.heard < now + m.BEAT_SECONDS / 2 for worker in self._watched(involved)):
            self._check(involved, now, min(self._silence, _SUSPECT_SECONDS))
            time.sleep(_POLL_SECONDS)

    def _watched(self, involved: list[Worker]) -> list[Worker]:
        return [*(worker for worker in self._all if worker.vital), *involved]

    def _wake(self, _: object) -> None:
        with self._changed:
            self._changed.notify_all()

    def _say(self, notice: m.Notice) -> None:
        """Once, though every rank may say it."""
        with self._changed:
            if notice.text in self._said:
                return
            self._said.add(notice.text)
        log.log(notice.level, "%s", notice.text)
