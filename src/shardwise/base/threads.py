"""The one way to run work in the background, so that its error reaches someone who waits.

Whoever starts a thread, a pool or an asyncio task says where its errors go:

- `errors_to=RESULT` if the starter waits for the result, which raises the error;
- `errors_to=failures` if nobody does. Every wait that depends on the work then calls `failures.check()`.
"""

import asyncio
import concurrent.futures
import contextlib
import enum
import threading
import traceback
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, Final, TypeVar

from shardwise.errors import RunError, ShardwiseError

Result = TypeVar("Result")
_LOOP_END_SECONDS = 5.0


class _Awaited(enum.Enum):
    RESULT = enum.auto()


RESULT: Final = _Awaited.RESULT


class Failures:
    """Keeps the first error of some background work, for those who wait on that work.

    Args:
        wake: is given that error once, on the thread that failed. It ends the waits that do not poll `check`.
        kind: what an error that is not one of ours becomes.
    """

    def __init__(
        self, wake: Callable[[ShardwiseError], object] | None = None, kind: type[ShardwiseError] = RunError
    ) -> None:
        self._wake, self._kind = wake, kind
        self._lock = threading.Lock()
        self.first: ShardwiseError | None = None

    def check(self) -> None:
        """Raise the first error, if there has been one."""
        if self.first is not None:
            raise self.first

    def record(self, name: str, error: BaseException) -> None:
        """Note that the work called `name` has failed."""
        failure = error if isinstance(error, ShardwiseError) else self._explain(name, error)
        with self._lock:
            if self.first is not None:
                return
            self.first = failure
        if self._wake:
            self._wake(failure)

    def _explain(self, name: str, error: BaseException) -> ShardwiseError:
        """The traceback is part of the text, because only the text crosses to another process."""
        details = "".join(traceback.format_exception(error)).rstrip()
        return self._kind(f"the background work {name!r} failed:\n{details}")


ErrorsTo = Failures | _Awaited


class Job(concurrent.futures.Future[Result]):
    """The outcome of one thread."""

    _thread: threading.Thread

    def join(self, timeout: float | None) -> bool:
        """Wait for the thread to end, without raising its error. False if it still runs."""
        self._thread.join(timeout)
        return not self._thread.is_alive()


def start(
    name: str, work: Callable[..., Result], *arguments: object, errors_to: ErrorsTo, daemon: bool = True
) -> Job[Result]:
    """Run `work(*arguments)` on a new thread. The interpreter waits at its exit for one that is no daemon."""
    job: Job[Result] = Job()

    def run() -> None:
        try:
            result = work(*arguments)
        except BaseException as error:
            job.set_exception(error)
        else:
            job.set_result(result)

    _route(name, job, errors_to)
    job.set_running_or_notify_cancel()
    job._thread = threading.Thread(target=run, name=f"shardwise-{name}", daemon=daemon)
    job._thread.start()
    return job


class Pool(concurrent.futures.ThreadPoolExecutor):
    """At most `size` threads, which are kept for the work that is submitted."""

    def __init__(self, name: str, size: int, *, errors_to: ErrorsTo) -> None:
        super().__init__(size, f"shardwise-{name}")
        self._name, self._errors_to = name, errors_to

    def submit(
        self, work: Callable[..., Result], /, *arguments: Any, **keywords: Any
    ) -> concurrent.futures.Future[Result]:
        future = super().submit(work, *arguments, **keywords)
        _route(self._name, future, self._errors_to)
        return future


class Loop:
    """An event loop on a thread of its own. Each piece of work has a future, which gets its error."""

    def __init__(self, name: str) -> None:
        self.loop = asyncio.new_event_loop()
        self._name = name
        self._lock = threading.Lock()
        self._closed = False
        self._thread = start(name, self._run, errors_to=RESULT)

    def submit(self, work: Coroutine[Any, Any, Result]) -> concurrent.futures.Future[Result]:
        """Run `work`, after all that was submitted before it has begun. Cancelling the future cancels it."""
        with self._lock:
            if self._closed:
                work.close()
                raise self._stopped()
            return asyncio.run_coroutine_threadsafe(self._until_closed(work), self.loop)

    def close(self) -> None:
        """Cancel all work. Whoever waits for some gets a `RunError`."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(_LOOP_END_SECONDS)

    async def _until_closed(self, work: Coroutine[Any, Any, Result]) -> Result:
        try:
            return await work
        except asyncio.CancelledError:
            if self._closed:
                raise self._stopped() from None
            raise

    def _run(self) -> None:
        self.loop.run_forever()
        self.loop.run_until_complete(self._cancel_all())
        self.loop.close()

    async def _cancel_all(self) -> None:
        await asyncio.sleep(0)  # a task that is cancelled before its first step could not say why
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=_LOOP_END_SECONDS)

    def _stopped(self) -> RunError:
        return RunError(f"the {self._name} has been stopped")


def start_task(
    name: str,
    work: Coroutine[Any, Any, Result],
    *,
    errors_to: ErrorsTo,
    loop: asyncio.AbstractEventLoop | None = None,
) -> asyncio.Task[Result]:
    """Run `work` on `loop`, or on the running one. Keep the task: a loop holds it only weakly."""
    task = (loop or asyncio.get_running_loop()).create_task(work, name=f"shardwise-{name}")
    _route(name, task, errors_to)
    return task


async def all_of(futures: Sequence[concurrent.futures.Future[Result]]) -> list[Result]:
    """Their results. After an error in one, or a cancellation, the others are cancelled."""
    try:
        return await asyncio.gather(*map(asyncio.wrap_future, futures))
    finally:
        for future in futures:
            future.cancel()


def settle(future: concurrent.futures.Future[Result], outcome: Result | BaseException) -> None:
    """Give a future its result or its error, unless it has been cancelled or has one already."""
    with contextlib.suppress(concurrent.futures.InvalidStateError):
        if isinstance(outcome, BaseException):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def _route(name: str, outcome: concurrent.futures.Future[Any] | asyncio.Task[Any], errors_to: ErrorsTo) -> None:
    if isinstance(errors_to, Failures):
        outcome.add_done_callback(partial(_record_if_failed, name, errors_to))


def _record_if_failed(
    name: str, failures: Failures, outcome: concurrent.futures.Future[Any] | asyncio.Future[Any]
) -> None:
    if not outcome.cancelled() and (error := outcome.exception()) is not None:
        failures.record(name, error)
