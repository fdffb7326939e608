"""Threads for an episode's blocking code. No call waits for a thread, so one that is stuck holds up no other."""

import asyncio
import contextvars
import inspect
import queue
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from shardwise.base import threads
from shardwise.base.plugins import is_async
from shardwise.rl.agents.board import Board, current_episode

_Call = tuple[Callable[[], Any], int, "Future[Any]"]


class Threads(threads.Pool):
    """A new thread for each call. As a loop's default executor, it serves `asyncio.to_thread` too."""

    def __init__(self, board: Board) -> None:
        super().__init__("blocking", 1, errors_to=threads.RESULT)
        self.board = board
        self.under_way: set[tuple[int, Future[Any]]] = set()

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> "Future[Any]":
        thread = OwnThread(self)
        try:
            return thread.submit(partial(work, *arguments, **keywords))
        finally:
            thread.close()

    def calls_of(self, episode: int) -> list["Future[Any]"]:
        """Those that are under way."""
        return [call for owner, call in list(self.under_way) if owner == episode]


class OwnThread:
    """One thread for all blocking calls on an object, which may have what only its maker can use, as SQLite's has."""

    def __init__(self, all_threads: Threads) -> None:
        self._all = all_threads
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._started = False

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """The result of a user's function, be it async or blocking."""
        work = partial(function, *arguments, **keywords)
        if is_async(function):
            return await work()
        result = await asyncio.wrap_future(self.submit(partial(contextvars.copy_context().run, work)))
        return await result if inspect.isawaitable(result) else result

    def submit(self, work: Callable[[], Any]) -> "Future[Any]":
        if not self._started:
            threads.start("blocking", self._serve, errors_to=threads.RESULT)  # each call's future gets its error
            self._started = True
        outcome: Future[Any] = Future()
        episode = current_episode.get()
        self._all.under_way.add((episode, outcome))
        outcome.add_done_callback(lambda _: self._all.under_way.discard((episode, outcome)))
        self._calls.put((work, episode, outcome))
        return outcome

    def close(self) -> None:
        """The thread ends after the calls that it has been given."""
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            self._run(*call)
            del call  # or a waiting thread would keep its last result

    def _run(self, work: Callable[[], Any], episode: int, outcome: "Future[Any]") -> None:
        if not outcome.set_running_or_notify_cancel():
            return
        try:
            with self._all.board.marking_this_thread(episode):
                result = work()
        except StopIteration as error:  # asyncio cannot carry it, and would wait for ever
            outcome.set_exception(RuntimeError(repr(error)).with_traceback(error.__traceback__))
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(result)
