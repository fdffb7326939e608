"""Reward workers, with a deadline on every call, retries, and a new worker for one that hangs or dies."""

import contextlib
import json
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field

from shardwise.data.examples import Example
from shardwise.errors import RunError, ShardwiseError
from shardwise.rewards.messages import Form, Outcome, Score, Task
from shardwise.rewards.worker import passed_from_python
from shardwise.run.config import Config
from shardwise.run.launch.local import ForkedProcess, LocalProcess
from shardwise.run.launch.workers import LateError, Pending, Spec, WorkerLostError, Workers

_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 0.25, 30.0
_GRACE_SECONDS = 2.0  # for an async function's own timeout to come first
_MOST_AT_ONCE = 1024


class RewardFailedError(RunError):
    """On one row, after all its tries."""


@dataclass
class _Job:
    task: Task
    where: str
    failures: int = 0
    scores: "Future[list[Score]]" = field(default_factory=Future)


class Scorer:
    """They run beside the driver, where the function's files are. A thread feeds each."""

    def __init__(self, config: Config) -> None:
        self._name, self._settings = config.reward, config.scoring
        launcher = ForkedProcess if config.reward in passed_from_python else LocalProcess
        self._workers = Workers(launcher, config.launch.timeout, config.launch.timeout)
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        try:
            started = list(map(self._start, range(config.scoring.workers)))
            self._workers.collect(started)
            (self._form,) = self._workers.collect([started[0].worker.call("form", returns=Form)])
        except BaseException:
            self._workers.close()
            raise
        self._threads = [threading.Thread(target=self._feed, args=each, daemon=True) for each in enumerate(started)]
        for thread in self._threads:
            thread.start()

    def submit(
        self, example: Example, completions: list[str], tokens: list[tuple[int, ...]]
    ) -> Sequence["Future[list[Score]]"]:
        """Together they give a score for each completion, in order."""
        answer = example.answer if isinstance(example.answer, str) else None
        row, size = json.dumps(example.for_reward(), default=str), len(completions) if self._form.batched else 1
        jobs = [
            _Job(Task(completions[at : at + size], tokens[at : at + size], answer, row, example.source), example.where)
            for at in range(0, len(completions), size)
        ]
        for job in jobs:
            self._jobs.put(job)
        return [job.scores for job in jobs]

    def close(self) -> None:
        self._workers.close()
        for _ in self._threads:
            self._jobs.put(None)

    def _start(self, number: int) -> Pending:
        spec = Spec(f"reward worker {number}", "shardwise.rewards.worker:RewardWorker", sharing=self._settings.workers)
        return self._workers.start(spec, self._name, self._settings)

    def _feed(self, number: int, started: Pending) -> None:
        while jobs := self._take():
            try:
                if started.worker.stopped or started.worker.process.ending():
                    self._workers.stop(started.worker)
                    self._workers.collect([started := self._start(number)])
                self._run(started, dict(enumerate(jobs)))
            except WorkerLostError as error:  # while it started
                for job in jobs:
                    self._fail(job, str(error))
            except ShardwiseError as error:
                for job in jobs:
                    with contextlib.suppress(InvalidStateError):
                        job.scores.set_exception(error)

    def _take(self) -> list[_Job]:
        """A fair share of what waits. None ends the thread."""
        jobs, share = [self._jobs.get()], self._jobs.qsize() // self._settings.workers
        with contextlib.suppress(queue.Empty):
            while jobs[-1] and len(jobs) <= min(share, _MOST_AT_ONCE):
                jobs.append(self._jobs.get_nowait())
        return [job for job in jobs if job] if jobs[-1] else []

    def _run(self, started: Pending, jobs: dict[int, _Job]) -> None:
        worker, timeout = started.worker, self._settings.timeout
        call = worker.call("score", [job.task for job in jobs.values()], returns=Outcome)
        try:
            for _, outcome in self._workers.stream([call], timeout + _GRACE_SECONDS * self._form.concurrent):
                job = jobs.pop(outcome.task)
                job.scores.set_result(outcome.scores) if outcome.failure is None else self._fail(job, outcome.failure)
        except (LateError, WorkerLostError) as error:
            self._workers.stop(worker)
            cause = f"it took over {timeout:g} s (scoring.timeout)" if isinstance(error, LateError) else str(error)
            under_way = self._settings.concurrency if self._form.concurrent else 1
            for at, job in enumerate(jobs.values()):
                self._fail(job, cause) if at < under_way else self._jobs.put(job)

    def _fail(self, job: _Job, cause: str) -> None:
        job.failures += 1
        if job.failures > self._settings.retries:
            tries = f" {job.failures} times" if job.failures > 1 else ""
            job.scores.set_exception(
                RewardFailedError(f"the reward {self._name} failed{tries} on {job.where}: {cause}")
            )
            return
        delay = min(_LONGEST_DELAY_SECONDS, _FIRST_DELAY_SECONDS * 2 ** min(job.failures - 1, 10))
        timer = threading.Timer(delay, self._jobs.put, [job])
        timer.daemon = True
        timer.start()
