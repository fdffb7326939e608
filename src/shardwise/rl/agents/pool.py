"""Runs episodes with a deadline and retries, and replaces a worker that is stuck or dead."""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from shardwise.base import threads
from shardwise.base.plugins import passed_from_python
from shardwise.errors import InputError, RunError, ShardwiseError
from shardwise.rl.agents import agents
from shardwise.rl.agents.episode import Model
from shardwise.rl.agents.orders import AgentFacts
from shardwise.rl.agents.station import Ask, Assignment, Breakdown, Station
from shardwise.rl.agents.tools import offered
from shardwise.rl.agents.venues import InThisProcess, InWorker, Venue
from shardwise.rl.data.examples import Example
from shardwise.rl.records.requests import Sampling
from shardwise.rl.records.trajectory import Trajectory
from shardwise.rl.workers.local import ForkedProcess, LocalProcess
from shardwise.rl.workers.retries import retry_delay
from shardwise.rl.workers.workers import Workers

_WATCH_SECONDS = 0.1
_LONGEST_TICK_SECONDS = 1.0
_CLOSING_SECONDS = 30.0
_MOST_FAILED_STARTS = 3

log = logging.getLogger(__name__)


class EpisodeFailedError(RunError):
    """On one row, after all its tries."""


class _Clock:
    """Seconds for which this process has run. A job that is suspended does not find all its deadlines passed."""

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def now(self) -> float:
        read_at = time.monotonic()
        self._seconds += min(read_at - self._read_at, _LONGEST_TICK_SECONDS)
        self._read_at = read_at
        return self._seconds


class EpisodePool:
    """The workers run beside the driver, where the agent's files are. Making the pool waits for them to start.

    When a worker is lost, only the episode that is to blame has failed, and the others start again. If several could
    be to blame, they are tried in halves on a further worker, until one is lost there alone.

    Args:
        retries: further tries after an episode fails.
        start_timeout: seconds for a worker's start.
    """

    def __init__(self, model: Model, retries: int, start_timeout: float) -> None:
        self._model, self._settings = model, model.rules.agent
        self._retries, self._start_timeout = retries, start_timeout
        references = [reference for named in self._settings.named.values() for reference in named]
        launcher = ForkedProcess if any(each in passed_from_python for each in references) else LocalProcess
        self._workers = Workers(launcher, start_timeout, start_timeout)

        self._lock = threading.Lock()  # for these four; the rest is the thread's alone
        self._submitted: list[Assignment] = []
        self._open: set[Future[Trajectory]] = set()
        self._end: ShardwiseError | None = None
        self._thread: threads.Job[None] | None = None

        self._clock = _Clock()
        self._numbers = itertools.count(1)
        self._waiting: list[Assignment] = []
        self._suspects: deque[list[Assignment]] = deque()
        self._stations: list[Station] = []  # all there are
        self._regular: dict[int, Station] = {}
        self._trial: Station | None = None
        self._local: Station | None = None
        self._failed_starts = 0
        self.description = AgentFacts()
        try:
            venues = [self._start_regular(number) for number in range(self._settings.workers if references else 0)]
            for venue in venues:
                self.description = venue.describe()
        except BaseException:
            self.close()
            raise

    def submit(
        self, example: Example, seed: int, sampling: Sampling, ask: Ask, function: Callable[..., Any] | None = None
    ) -> "Future[Trajectory]":
        """One episode, of the config's agent or else of `function`, which runs in this process.

        Cancelling the future ends the episode. An error of `ask` becomes the future's, and is not tried again.
        """
        if function is None and not self._settings.named:
            raise InputError("there is neither a function nor an agent in the config to run an episode with")
        agent = None if function is None else agents.of_function(function, "function", {})
        assignment = Assignment(example, seed, sampling, ask, agent)
        with self._lock:
            if self._end:
                raise self._end
            self._submitted.append(assignment)
            self._open.add(assignment.outcome)
            if self._thread is None:
                self._thread = threads.start("episodes", self._serve, errors_to=threads.Failures(wake=self._stop))
        assignment.outcome.add_done_callback(self._forget)
        self._workers.wake()
        return assignment.outcome

    def opening(self, example: Example) -> Example:
        """The example with the schemas of `agent.tools`, as the first turn renders it."""
        if not self.description.schemas:
            return example
        tools = offered(example.variables, self.description.schemas)
        return example._replace(variables={**example.variables, "tools": tools})

    def close(self) -> None:
        self._stop(RunError("the episodes have been stopped"))
        if self._thread:
            self._thread.join(_CLOSING_SECONDS)
        else:
            self._close_stations()
        self._workers.close()

    def _forget(self, outcome: "Future[Trajectory]") -> None:
        with self._lock:
            self._open.discard(outcome)

    def _stop(self, error: ShardwiseError) -> None:
        """Every episode gets this error, and so does whoever submits one later."""
        with self._lock:
            self._end = self._end or error
            outcomes = list(self._open)
        self._workers.wake()
        for outcome in outcomes:
            threads.settle(outcome, self._end)

    def _serve(self) -> None:
        watched = 0.0
        try:
            while not self._end:
                self._workers.failures.check()
                if self._clock.now() - watched >= _WATCH_SECONDS:
                    watched = self._clock.now()
                    for station in list(self._stations):
                        self._watch(station)
                self._deal()
                for station in self._stations:
                    station.relay()
                with self._workers.changed:
                    self._workers.changed.wait_for(self._has_news, _WATCH_SECONDS)
        finally:
            self._close_stations()

    def _has_news(self) -> bool:
        return bool(self._end or self._submitted) or any(station.has_news() for station in self._stations)

    def _deal(self) -> None:
        """Begin what waits, on the workers that have the fewest episodes."""
        with self._lock:
            waiting, self._waiting, self._submitted = [*self._waiting, *self._submitted], [], []
        for assignment in waiting:
            if assignment.outcome.done():
                continue
            station = self._station_for(assignment) if assignment.not_before <= self._clock.now() else None
            if station:
                station.begin(next(self._numbers), assignment, self._clock.now())
            else:
                self._waiting.append(assignment)
        self._try_suspects()

    def _station_for(self, assignment: Assignment) -> Station | None:
        if assignment.agent:
            self._local = self._local or self._open_station(InThisProcess(self._workers, self._model))
            return self._local
        for number in range(self._settings.workers):
            if number not in self._regular:
                self._start_regular(number)
        ready = (station for station in self._regular.values() if station.venue.ready)
        return min(ready, key=lambda station: len(station.tries), default=None)

    def _try_suspects(self) -> None:
        while self._suspects and all(each.outcome.done() for each in self._suspects[0]):
            self._suspects.popleft()
        if self._suspects and self._trial is None:
            self._trial = self._open_station(InWorker(self._workers, self._model.rules, "the spare episode worker"))
        if self._trial is None or self._trial.tries:
            return
        if not self._suspects:
            self._close(self._trial)
        elif self._trial.venue.ready:
            for assignment in self._suspects.popleft():
                self._trial.begin(next(self._numbers), assignment, self._clock.now())

    def _watch(self, station: Station) -> None:
        if station.starting_since is not None:
            self._watch_start(station, self._clock.now() - station.starting_since)
            return
        station.relay()  # what it said before it died still counts
        if loss := station.watch(self._clock.now()):
            self._replace(station, loss)
        elif station.retired and station is not self._local:
            self._withdraw(station)
            if not station.is_needed:
                log.info("%s is replaced, as code of an episode that has ended is stuck in it", station.venue.name)
                self._close(station)

    def _watch_start(self, station: Station, seconds: float) -> None:
        if station.venue.ready:
            station.starting_since, self._failed_starts = None, 0
        elif seconds > self._start_timeout:
            raise RunError(f"{station.venue.name} took over {self._start_timeout:g} s to start (launch.timeout)")
        elif ending := station.venue.ending():
            self._failed_starts += 1
            if self._failed_starts >= _MOST_FAILED_STARTS:
                raise RunError(f"{station.venue.name} {ending} while it started, {self._failed_starts} times in a row")
            self._close(station)

    def _replace(self, station: Station, loss: Breakdown) -> None:
        is_local, was_alone = station is self._local, station is self._trial and len(station.tries) == 1
        self._close(station)
        self._waiting += loss.others
        if loss.certain or was_alone or is_local:
            for assignment in loss.suspects:
                self._fail(assignment, loss.cause, apart=not is_local)
        elif loss.suspects:
            log.warning(
                "%s is lost; %d episodes start again apart, to find the cause", station.venue.name, len(loss.suspects)
            )
            middle = len(loss.suspects) // 2
            self._suspects += filter(None, (loss.suspects[:middle], loss.suspects[middle:]))

    def _fail(self, assignment: Assignment, cause: str, *, apart: bool = False) -> None:
        """An episode that has cost a worker is tried again `apart` from the others."""
        assignment.failures += 1
        if assignment.failures > self._retries:
            tries = f" {assignment.failures} times" if assignment.failures > 1 else ""
            assignment.settle(EpisodeFailedError(f"an episode failed{tries} on {assignment.example.where}: {cause}"))
        elif apart:
            self._suspects.append([assignment])
        else:
            assignment.not_before = self._clock.now() + retry_delay(assignment.failures)
            self._waiting.append(assignment)

    def _start_regular(self, number: int) -> InWorker:
        venue = InWorker(self._workers, self._model.rules, f"episode worker {number}")
        self._regular[number] = self._open_station(venue)
        return venue

    def _open_station(self, venue: Venue) -> Station:
        self._stations.append(Station(venue, self._settings.timeout, self._clock.now(), self._fail, self._workers.wake))
        return self._stations[-1]

    def _withdraw(self, station: Station) -> None:
        """It gets no more episodes, and another takes its place when one is needed."""
        self._regular = {number: each for number, each in self._regular.items() if each is not station}
        if station is self._trial:
            self._trial = None
        if station is self._local:
            self._local = None

    def _close(self, station: Station) -> None:
        self._withdraw(station)
        self._stations.remove(station)
        station.close()

    def _close_stations(self) -> None:
        while self._stations:
            self._close(self._stations[-1])
