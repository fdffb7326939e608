"""Reward workers, with a deadline on every call, retries, and a new worker for one that hangs or dies."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shardwise.base import threads
from shardwise.base.plugins import passed_from_python
from shardwise.base.text import encodable
from shardwise.errors import RunError, ShardwiseError
from shardwise.rl.data import values
from shardwise.rl.data.conversations import Messages
from shardwise.rl.data.examples import Example
from shardwise.rl.records.arrays import Ids, as_ids
from shardwise.rl.rewards.builtin import BUILT_IN
from shardwise.rl.rewards.messages import Completion, Moment, Outcome, RewardCall, RewardRow, Score
from shardwise.rl.rewards.settings import ScoringSettings
from shardwise.rl.rewards.worker import RewardWorker
from shardwise.rl.workers.local import ForkedProcess, LocalProcess
from shardwise.rl.workers.remote import Pending, Remote, Spec
from shardwise.rl.workers.retries import retry_delay
from shardwise.rl.workers.workers import LateError, WorkerLostError, Workers

_GRACE_SECONDS = 2.0  # for an async function's own timeout to come first
_MOST_AT_ONCE = 1024
_ROW_BYTES_AT_ONCE = 32 << 20  # a call takes no further row once it has this much


class RewardFailedError(RunError):
    """On one row, after all its tries."""

    @staticmethod
    def after(failures: int, reward: str, where: str, cause: str) -> "RewardFailedError":
        tries = f" {failures} times" if failures > 1 else ""
        return RewardFailedError(f"the reward {reward} failed{tries} on {where}: {cause}")


@dataclass(eq=False)
class _Group:
    example: Example
    needs_columns: bool
    needs_answer: bool

    @cached_property
    def row(self) -> RewardRow:
        """Encoded when a worker is about to get it, so that those that wait take no memory."""
        columns = values.encode(self.example.for_reward()) if self.needs_columns else ""
        answer = self.example.answer if self.needs_answer else None
        return RewardRow(columns, answer if isinstance(answer, str) else None, self.example.source)


@dataclass(eq=False)
class _Job:
    task: RewardCall
    group: _Group
    failures: int = 0
    not_before: float = 0.0  # for a retry
    sent_at: float = 0.0
    scores: "Future[list[Score]]" = field(default_factory=Future)


class _Backlog:
    """The jobs that have no result yet, and among them those that wait for a worker."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._changed = threading.Condition()
        self._open: set[_Job] = set()
        self._ready: deque[_Job] = deque()
        self._delayed: list[_Job] = []
        self._end: ShardwiseError | None = None

    def add(self, jobs: Sequence[_Job]) -> None:
        with self._changed:
            if self._end:
                raise self._end
            self._open.update(jobs)
            for job in jobs:
                (self._delayed if job.not_before else self._ready).append(job)
            self._changed.notify_all()

    def take(self, most: int, *, wait: bool) -> list[_Job]:
        """A fair share of what is ready."""
        with self._changed:
            while True:
                if self._end:
                    raise self._end
                now = time.monotonic()
                self._ready.extend(job for job in self._delayed if job.not_before <= now)
                self._delayed = [job for job in self._delayed if job.not_before > now]
                if self._ready or not wait:
                    break
                self._changed.wait(min((job.not_before - now for job in self._delayed), default=None))
            share = min(most, math.ceil(len(self._ready) / self._workers))
            return [self._ready.popleft() for _ in range(share)]

    def put_back(self, jobs: Sequence[_Job]) -> None:
        with self._changed:
            self._ready.extendleft(reversed(jobs))
            self._changed.notify_all()

    def settle(self, job: _Job, result: list[Score] | ShardwiseError) -> None:
        with self._changed:
            self._open.discard(job)
        threads.settle(job.scores, result)

    def end(self, error: ShardwiseError) -> None:
        """Every job gets this error, and so does whoever adds or takes one later."""
        with self._changed:
            self._end = self._end or error
            jobs = list(self._open)
            self._changed.notify_all()
        for job in jobs:
            self.settle(job, self._end)


class Scorer:
    """The workers run beside the driver, where the function's files are. `columns` are those of any row."""

    def __init__(
        self,
        rewards: list[str],
        settings: ScoringSettings,
        timeout: float,
        columns: Collection[str] | None = None,
        *,
        has_company: bool = False,
    ) -> None:
        """`timeout` is for a worker's start. With `has_company`, other rewards score the same samples."""
        self._rewards, self._settings, self._has_company = rewards, settings, has_company
        self._has_own = any(each not in BUILT_IN for each in rewards)
        self._has_built_in = any(each in BUILT_IN for each in rewards)
        self._columns = None if columns is None else sorted(map(encodable, columns))
        launcher = ForkedProcess if passed_from_python.keys() & rewards else LocalProcess
        self._workers = Workers(launcher, timeout, timeout)
        self._backlog, self._numbers = _Backlog(settings.workers), itertools.count()
        failures = threads.Failures(wake=self._backlog.end)
        try:
            started = list(map(self._start, range(settings.workers)))
            self._workers.collect([each.started for each in started])
            (self._form,) = self._workers.collect([started[0].call(RewardWorker.form)])
            for number, each in enumerate(started):
                threads.start("feeder", self._feed, number, each, errors_to=failures)
        except BaseException:
            self.close()
            raise

    def submit(
        self,
        example: Example,
        completions: list[str],
        tokens: Sequence[Ids],
        moment: Moment,
        messages: Sequence[Messages] | None = None,
        states: Sequence[dict[str, Any] | None] | None = None,
    ) -> Sequence["Future[list[Score]]"]:
        """Together the futures give a score for each completion, in order.

        Args:
            messages: the conversation that each completion ends.
            states: for an agent's episodes, each one's `Trajectory.state`; None for single replies.
        """
        reads = self._form.reads
        samples = [
            Completion(
                text,
                as_ids(tokens[at]) if "tokens" in reads else None,
                messages[at] if messages and "messages" in reads else None,
                states[at] if states and "state" in reads else None,
                of_agent=states is not None,
            )
            for at, text in enumerate(completions)
        ]
        group, row = _Group(example, self._has_own, self._has_built_in), next(self._numbers)
        size = len(completions) if self._form.batched else 1
        jobs = [
            _Job(RewardCall(next(self._numbers), row, samples[at : at + size], moment), group)
            for at in range(0, len(completions), size)
        ]
        self._backlog.add(jobs)
        return [job.scores for job in jobs]

    def close(self) -> None:
        self._backlog.end(RunError("the reward workers have been stopped"))
        self._workers.close()

    def _start(self, number: int) -> Remote[RewardWorker]:
        spec = Spec(
            f"reward worker {number}",
            sharing=self._settings.workers,
            guarded=self._has_own,
        )
        return self._workers.start(spec, RewardWorker, self._rewards, self._settings, self._columns, self._has_company)

    def _feed(self, number: int, worker: Remote[RewardWorker]) -> None:
        """Keep one worker busy, until the backlog raises at its end."""
        room = self._settings.concurrency if self._form.concurrent else _MOST_AT_ONCE
        under_way: dict[int, _Job] = {}
        rows_held: set[int] = set()
        while True:
            jobs = self._within_one_call(self._backlog.take(room - len(under_way), wait=not under_way))
            if not under_way and (worker.stopped or worker.process.ending()):
                self._workers.stop(worker)
                worker, rows_held = self._start(number), set()
                try:
                    self._workers.collect([worker.started])
                except WorkerLostError as error:
                    for job in jobs:
                        self._fail(job, str(error))
                    continue
            rows = {job.task.row: job.group.row for job in jobs if job.task.row not in rows_held}
            rows_held = {job.task.row for job in jobs} or rows_held
            for job in jobs:
                job.sent_at, under_way[job.task.number] = time.monotonic(), job
            self._follow(worker.stream(RewardWorker.score, [job.task for job in jobs], rows), under_way)

    def _within_one_call(self, jobs: list[_Job]) -> list[_Job]:
        """The first of the jobs; the others go back."""
        groups: set[_Group] = set()
        nbytes = 0
        for at, job in enumerate(jobs):
            if job.group in groups:
                continue
            if nbytes >= _ROW_BYTES_AT_ONCE:
                self._backlog.put_back(jobs[at:])
                return jobs[:at]
            groups.add(job.group)
            nbytes += len(job.group.row.columns) + len(job.group.row.answer or "")
        return jobs

    def _follow(self, call: Pending[Outcome], under_way: dict[int, _Job]) -> None:
        """Hand on a call's outcomes. If the worker is late or lost, nothing is under way afterwards."""
        concurrent, timeout = self._form.concurrent, self._settings.timeout
        patience = timeout + _GRACE_SECONDS if concurrent else timeout
        began = time.monotonic()
        try:
            for _, outcome in self._workers.stream([call], patience):
                job = under_way.pop(outcome.task)
                if outcome.failure is None:
                    self._backlog.settle(job, outcome.scores)
                else:
                    self._fail(job, outcome.failure)
            if any(began - job.sent_at > patience for job in under_way.values()):
                raise LateError  # it has had a turn since it was cancelled, and goes on
        except (LateError, WorkerLostError) as error:
            self._workers.stop(call.worker)
            cause = f"it took over {timeout:g} s (scoring.timeout)" if isinstance(error, LateError) else str(error)
            jobs = list(under_way.values())
            begun = len(jobs) if concurrent else 1
            under_way.clear()
            self._backlog.put_back(jobs[begun:])
            for job in jobs[:begun]:
                self._fail(job, cause)

    def _fail(self, job: _Job, cause: str) -> None:
        job.failures += 1
        if job.failures > self._settings.retries:
            name, where = ", ".join(self._rewards), job.group.example.where
            self._backlog.settle(job, RewardFailedError.after(job.failures, name, where, cause))
            return
        job.not_before = time.monotonic() + retry_delay(job.failures)
        self._backlog.add([job])
