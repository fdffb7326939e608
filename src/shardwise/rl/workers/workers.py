"""Start workers, whatever launches them, and wait for their answers."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, cast

from shardwise.base import threads
from shardwise.base.memory import Peak
from shardwise.errors import RunError, listed
from shardwise.rl.workers import messages as m
from shardwise.rl.workers.remote import Arguments, Pending, Process, Remote, Result, Spec, Worker

_POLL_SECONDS = 0.05
_SUSPECT_SECONDS = 10.0  # of silence, once something has gone wrong anyway
_SUSPENDED_SECONDS = 2.0  # between two polls: the driver itself stood still

Launcher = Callable[[Spec], Process]
Remotes = Sequence[Remote[Any]]

log = logging.getLogger(__name__)


class WorkerLostError(RunError):
    """It died, or fell silent. Unlike after an error of its own, a new one may well succeed."""

    def __init__(self, worker: Remote[Any], how: str) -> None:
        self.worker, self.summary = worker, f"{worker.name} {how}"
        text = self.summary
        if worker.snapshot and "SIGKILL" in how:
            text += f"; if the system ran out of memory:\n{worker.snapshot}"
        super().__init__(text)


class LateError(RunError):
    """A worker that is alive did not answer in time."""


class Workers:
    """Every wait goes through here, so it has a deadline and ends when a worker that it depends on does."""

    def __init__(
        self, launcher: Launcher, timeout: float, silence: float, interruption: Callable[[], None] = lambda: None
    ) -> None:
        """`interruption` is called during waits, and may raise to end them."""
        self._launcher, self._timeout, self._silence, self._interruption = launcher, timeout, silence, interruption
        self._all: list[Remote[Any]] = []
        self.changed = threading.Condition()
        self.failures = threads.Failures(wake=self.wake)  # of any background work that these waits depend on
        self._peak, self._said, self._closed = Peak(), set[str](), False
        self._polled = self._listening_since = time.monotonic()

    def start(
        self, spec: Spec, kind: Callable[Arguments, Worker], /, *arguments: Arguments.args, **keywords: Arguments.kwargs
    ) -> Remote[Worker]:
        """Start a process that builds `kind(*arguments)`. Its `started` is answered once it has."""
        process = self._launcher(replace(spec, entry=f"{kind.__module__}:{kind.__qualname__}"))
        worker = Remote[Worker](spec, process, self)
        self._all.append(worker)
        if self._closed:  # by another thread
            self.stop(worker)
        worker.started = worker.call(cast(Any, kind).__init__, *arguments, **keywords)
        return worker

    def stop(self, worker: Remote[Any]) -> None:
        with self.changed:
            if worker not in self._all:
                return
            self._all.remove(worker)
        worker.stop()

    def close(self) -> None:
        self._closed = True
        for worker in self._all[::-1]:
            self.stop(worker)

    def collect(self, calls: Sequence[Pending[Result]]) -> list[Result]:
        """The calls' results, once all have them. The first error is raised as soon as it comes."""
        for _ in self.stream(calls):
            pass
        return [call.result() for call in calls]

    def stream(
        self, calls: Sequence[Pending[Result]], between_items: float | None = None
    ) -> Iterator[tuple[Pending[Result], Result]]:
        """Each item as it comes, until all calls are answered. The deadline is for all of it, or else for each item."""
        timeout, involved = between_items or self._timeout, [call.worker for call in calls]
        deadline = time.monotonic() + timeout

        def has_news() -> bool:
            return all(call.done() for call in calls) or any(call.items or _has_failed(call) for call in calls)

        for _ in self._polls(involved, has_news):
            answered = [call for call in calls if call.done()]
            for call in calls:
                for item in call.take_items():
                    yield call, item
                    if between_items:
                        deadline = time.monotonic() + timeout
            if failed := next(filter(_has_failed, answered), None):
                self.raise_if_any_is_lost(involved)  # a rank's death can reach its peers before it reaches us
                failed.raise_if_failed()
            if len(answered) == len(calls):
                return
            if time.monotonic() > deadline and (late := [call for call in calls if not call.done()]):
                if not between_items:
                    self.raise_if_any_is_lost(involved)
                names = listed([call.worker.name for call in late])
                raise LateError(f"{names} took over {timeout:g} s for {late[0].method} (launch.timeout)")

    def wait(self, future: "Future[Result]") -> Result:
        """For the work of another thread, whose own waits have deadlines."""
        future.add_done_callback(self.wake)
        self.wait_until(future.done)
        return future.result()

    def wait_until(self, condition: Callable[[], bool], involved: Remotes = ()) -> None:
        """Wait for `condition`, which holds the caller's deadline. It is tried at every answer, item and `wake`."""
        for _ in self._polls(involved, condition):
            if condition():
                return

    def wake(self, _: object = None) -> None:
        """Have every wait look again now."""
        with self.changed:
            self.changed.notify_all()

    def check(self, involved: Remotes = ()) -> None:
        """Raise if one of these workers or a vital one is lost, or if background work has failed."""
        now = time.monotonic()
        if now - self._polled > _SUSPENDED_SECONDS:
            self._listening_since = now
        self._polled = now
        self._check(involved, self._listening_since, self._silence)

    def raise_if_any_is_lost(self, involved: Remotes) -> None:
        """Returns once all have been heard from."""
        now = time.monotonic()
        while any(worker.heard < now + m.BEAT_SECONDS / 2 for worker in self._watched(involved)):
            self._check(involved, now, min(self._silence, _SUSPECT_SECONDS))
            time.sleep(_POLL_SECONDS)

    def snapshot_memory(self, workers: Remotes) -> list[str]:
        """What holds each worker's memory, as text."""
        snapshots: list[str] = self.collect([worker.send(m.SNAPSHOT, {}, str) for worker in workers])
        for worker, snapshot in zip(workers, snapshots, strict=True):
            worker.snapshot = snapshot
        return snapshots

    def take_peak(self) -> Peak:
        """The most that any one worker has told of holding since last time."""
        with self.changed:
            peak, self._peak = self._peak, Peak()
        return peak

    def note_peak(self, peak: Peak) -> None:
        self._peak = self._peak.higher(peak)

    def say(self, notice: m.Notice) -> None:
        """Log a worker's notice once, though every rank may send it."""
        with self.changed:
            if notice.text in self._said:
                return
            self._said.add(notice.text)
        log.log(notice.level, "%s", notice.text)

    def _polls(self, involved: Remotes, has_news: Callable[[], bool]) -> Iterator[None]:
        while True:
            with self.changed:
                self.changed.wait_for(has_news, _POLL_SECONDS)
            yield
            self._interruption()
            self.check(involved)

    def _check(self, involved: Remotes, listening_since: float, silence: float) -> None:
        self.failures.check()
        if self._closed or any(worker.stopped for worker in involved):
            raise RunError("the workers have been stopped")
        for worker in self._watched(involved):
            if ending := worker.process.ending():
                raise WorkerLostError(worker, ending)
            if time.monotonic() - max(worker.heard, listening_since) > silence:
                raise WorkerLostError(worker, f"has been silent for {silence:g} s: it is stopped, or cut off")

    def _watched(self, involved: Remotes) -> list[Remote[Any]]:
        return [*(worker for worker in self._all if worker.vital), *involved]


def _has_failed(call: Pending[Any]) -> bool:
    return bool(call.answer and call.answer.failure)
