"""The driver's view of its workers, whatever launched them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec

from shardwise.errors import RunError, ShardwiseError, listed
from shardwise.memory import Peak
from shardwise.run.launch.messages import CONSTRUCT, SNAPSHOT, Answer, Call
from shardwise.wire import Channel

_POLL_SECONDS = 0.05
_CAUSE_SECONDS = 0.5

Result = TypeVar("Result")


@dataclass(frozen=True)
class Spec:
    name: str
    entry: str  # module:Class
    python: str | None = None
    environment: dict[str, str] = field(default_factory=dict)


class Process(Protocol):
    channel: Channel

    def ending(self) -> str | None:
        """How it ended, or None while it runs."""

    def kill(self) -> None: ...


Launcher = Callable[[Spec], Process]


class Pending(NamedTuple, Generic[Result]):
    worker: "Worker"
    method: str
    future: "Future[Answer]"
    kind: type[Result]


class Worker:
    """Calls return at once, and are answered in order."""

    def __init__(self, name: str, process: Process) -> None:
        self.name, self.process = name, process
        self.snapshot = ""  # of its memory, kept in case the kernel kills it
        self.failure: ShardwiseError | None = None
        self._unanswered: deque[Future[Answer]] = deque()
        self._sender = ThreadPoolExecutor(1, "shardwise-call")  # a stopped worker must not block the driver
        self._receiver = threading.Thread(target=self._receive, name="shardwise-answers", daemon=True)
        self._receiver.start()

    def call(self, method: str, *arguments: object, returns: type[Result] | Any = None) -> Pending[Result]:
        self._unanswered.append(future := Future[Answer]())
        encoded = [msgspec.Raw(msgspec.msgpack.encode(argument)) for argument in arguments]
        self._sender.submit(self.process.channel.send, Call(method, encoded))
        return Pending(self, method, future, returns)

    def stop(self) -> None:
        self.process.kill()
        self.process.channel.interrupt()
        self._sender.shutdown(cancel_futures=True)
        self._receiver.join(_CAUSE_SECONDS)
        self.process.channel.close()

    def _receive(self) -> None:
        try:
            while True:
                answer: Answer = self.process.channel.receive(Answer)
                if answer.failure and not self.failure:
                    self.failure = answer.failure.error()
                self._unanswered.popleft().set_result(answer)
        except ShardwiseError:
            return  # it has ended, which `Workers` notices


class Workers:
    """Every wait goes through `collect`, so it has a deadline and ends when any worker does."""

    def __init__(self, launcher: Launcher, timeout: float, interruption: Callable[[], None]) -> None:
        """`interruption` is called during waits, and may raise to end them."""
        self._launcher, self._timeout, self._interruption = launcher, timeout, interruption
        self._all: list[Worker] = []
        self._peak = Peak()

    def start(self, spec: Spec, *arguments: object) -> tuple[Worker, Pending[None]]:
        self._all.append(worker := Worker(spec.name, self._launcher(spec)))
        return worker, worker.call(CONSTRUCT, *arguments)

    def collect(self, calls: Sequence[Pending[Result]], timeout: float | None = None, doing: str = "") -> list[Result]:
        timeout = timeout or self._timeout
        deadline = time.monotonic() + timeout
        while True:
            unfinished = wait([call.future for call in calls], _POLL_SECONDS).not_done
            self._raise_any_failure()
            if not unfinished:
                break
            self._interruption()
            if time.monotonic() > deadline:
                late = [call for call in calls if call.future in unfinished]
                doing = doing or f"{late[0].method} (launch.timeout)"
                raise RunError(f"{listed([call.worker.name for call in late])} took over {timeout:g} s for {doing}")
        answers = [call.future.result() for call in calls]
        self._peak = Peak(*(max(column) for column in zip(self._peak, *(each.peak for each in answers), strict=True)))
        return [msgspec.msgpack.decode(each.result, type=call.kind) for call, each in zip(calls, answers, strict=True)]

    def take_peak(self) -> Peak:
        """The most that any one worker held during the calls collected since last time."""
        peak, self._peak = self._peak, Peak()
        return peak

    def snapshot_memory(self) -> str:
        snapshots: list[str] = self.collect([worker.call(SNAPSHOT, returns=str) for worker in self._all])
        for worker, snapshot in zip(self._all, snapshots, strict=True):
            worker.snapshot = snapshot
        return "\n".join(filter(None, snapshots))

    def close(self) -> None:
        while self._all:
            self._all.pop().stop()

    def _raise_any_failure(self) -> None:
        if not any(worker.failure or worker.process.ending() for worker in self._all):
            return
        time.sleep(_CAUSE_SECONDS)  # a rank's death can reach its peers before it reaches us
        for worker in self._all:
            if ending := worker.process.ending():
                hint = f"; if the system ran out of memory:\n{worker.snapshot}" if "SIGKILL" in ending else ""
                raise RunError(f"{worker.name} {ending}{hint if worker.snapshot else ''}")
        raise next(worker.failure for worker in self._all if worker.failure)
