"""Shared memory that says whose code an event loop and its threads are running.

It can be read when the process is dead, or when a call holds the interpreter's lock, and so tells who is to blame.
"""

import asyncio
import contextlib
import mmap
import os
import threading
import time
from collections.abc import Coroutine, Generator, Iterator
from contextvars import ContextVar
from typing import Any

import psutil

from shardwise.base.memory import nameless_file

_SLOTS = 1 << 15  # for threads; a call beyond them goes unmarked
_STEPS, _LOOP = 0, 1  # a slot has two cells: a thread's id, and the number of the episode that it runs, or 0
_GLANCE_SECONDS = 0.05

current_episode: ContextVar[int] = ContextVar("shardwise_episode", default=0)


class Board:
    def __init__(self, path: str | None = None) -> None:
        """A new one, or the one with that `path`."""
        self._descriptor = os.open(path, os.O_RDWR) if path else nameless_file("shardwise-episodes")
        os.ftruncate(self._descriptor, 8 * (_LOOP + 2 * _SLOTS))
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self._cells = memoryview(mmap.mmap(self._descriptor, 0)).cast("q")
        self._unused, self._free = iter(range(_LOOP + 2, len(self._cells), 2)), list[int]()

    def close(self) -> None:
        """Its path ends. The memory stays for as long as anything marks it."""
        os.close(self._descriptor)

    @property
    def steps(self) -> int:
        """Grows for as long as the loop is not held up."""
        return self._cells[_STEPS]

    def on_the_loop(self) -> set[int]:
        return {self._cells[_LOOP + 1]} - {0}

    def running(self) -> set[int]:
        """The episodes whose code is under way, on the loop or on a thread."""
        return set(self._cells[_LOOP + 1 :: 2]) - {0}

    def not_waiting_for_the_lock(self) -> set[int]:
        """Those of `running` that may hold the interpreter's lock. A thread that waits for it keeps waking."""
        slots = zip(self._cells[_LOOP::2], self._cells[_LOOP + 1 :: 2], strict=True)
        episodes = {thread: episode for thread, episode in slots if episode}
        before = {thread: _wakings(thread) for thread in episodes}
        time.sleep(_GLANCE_SECONDS)
        return {episode for thread, episode in episodes.items() if _wakings(thread) == before[thread]}

    def watch(self, loop: asyncio.AbstractEventLoop) -> None:
        """Mark each step of the loop's later tasks. To be called on its thread."""
        self._cells[_LOOP] = threading.get_native_id()

        def make_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
            return asyncio.Task(_Marked(work, self._cells) if asyncio.iscoroutine(work) else work, loop=loop, **options)

        loop.set_task_factory(make_task)

    @contextlib.contextmanager
    def marking_this_thread(self, episode: int) -> Iterator[None]:
        try:
            slot = self._free.pop()
        except IndexError:
            slot = next(self._unused, 0)
        if not slot:
            yield
            return
        self._cells[slot], self._cells[slot + 1] = threading.get_native_id(), episode
        try:
            yield
        finally:
            self._cells[slot + 1] = 0
            self._free.append(slot)


class _Marked(Coroutine[Any, Any, Any]):
    """A task's coroutine, whose episode is on the board during each of its steps."""

    def __init__(self, work: Any, cells: memoryview) -> None:
        self._work, self._cells = work, cells

    def send(self, value: Any) -> Any:
        return self._step(self._work.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._work.throw, *error)

    def close(self) -> None:
        self._work.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._work.__await__()  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        """anyio, for one, looks at the frame of a task's coroutine."""
        return getattr(self._work, name)

    def _step(self, resume: Any, *arguments: Any) -> Any:
        self._cells[_STEPS] += 1
        self._cells[_LOOP + 1] = current_episode.get()
        try:
            return resume(*arguments)
        finally:
            self._cells[_LOOP + 1] = 0


def _wakings(thread: int) -> int:
    try:
        return int(psutil.Process(thread).num_ctx_switches().voluntary)
    except (psutil.Error, NotImplementedError):
        return 0
