"""SIGTERM and SIGUSR1 ask the run to save and leave."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from shardwise.errors import RunError
from shardwise.rl.workers.messages import PREEMPTION_SIGNALS


class PreemptedError(RunError):
    pass


_listening: list["Preemption"] = []  # a process has one handler for a signal, so the last one counts


def check_for_preemption() -> None:
    """`Preemption.check`, for a long wait that belongs to no phase of the run."""
    if _listening:
        _listening[-1].check()


class Preemption:
    def __init__(self) -> None:
        self._signal: str | None = None
        self._deferred = False

    @contextmanager
    def listening(self, wanted: bool = True) -> Iterator[None]:
        numbers = PREEMPTION_SIGNALS if wanted and threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._note) for number in numbers}
        if previous:
            _listening.append(self)
        try:
            yield
        finally:
            if previous:
                _listening.remove(self)
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """For work that changes the trainer's state or saves it, and so must be finished."""
        before, self._deferred = self._deferred, True
        try:
            yield
        finally:
            self._deferred = before

    def check(self) -> None:
        if self._signal and not self._deferred:
            raise PreemptedError(f"pre-empted by {self._signal}")

    def _note(self, number: int, frame: object) -> None:
        self._signal = signal.Signals(number).name
