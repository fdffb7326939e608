"""One run to a folder.

On one host the kernel's lock decides, and ends with its process. Shared file systems do not always
carry such locks, so the owner also keeps rewriting the file, and another host waits to see it stand still.
"""

import contextlib
import fcntl
import itertools
import logging
import os
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import Literal

from shardwise.base import threads
from shardwise.errors import InputError, RunError
from shardwise.rl.workers.preemption import check_for_preemption
from shardwise.weights.transport import forks
from shardwise.weights.transport.address import kernel_id

EXPIRY_SECONDS = 30.0
_BEATS_PER_EXPIRY = 10
_LOOKS_PER_EXPIRY = 4 * _BEATS_PER_EXPIRY
_EXPIRIES_FOR_A_SERVER = 4  # a file server keeps a dead host's lock for a while: NFS 4 for 90 s
_READ_PAUSES = (0.1, 0.5, 2.0)  # seconds between tries; a shared file system fails now and then

log = logging.getLogger(__name__)


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self._path = folder / ".lock"
        self._kernel = kernel_id()
        self._owner = f"{self._kernel} {secrets.token_hex(8)} process {os.getpid()} on {socket.gethostname()}"
        self._file = self._path.open("a")
        forks.close_in_children(self._file)  # or the lock would last as long as they do
        try:
            self._take()
        except BaseException:
            self._file.close()
            raise
        self._released = threading.Event()
        self._failures = threads.Failures()
        self._heart = threads.start("lock", self._beat, errors_to=self._failures)

    def check(self) -> None:
        """A run that stood still for too long may have lost the folder, and must not write to it."""
        self._failures.check()
        if not (holder := self._read()).startswith(self._owner):
            raise RunError(f"{self._path.parent} has been taken over by {_who(holder)}")

    def release(self) -> None:
        self._released.set()
        if self._heart.join(EXPIRY_SECONDS):  # else the file system hangs, and the lock is left to expire
            with contextlib.suppress(OSError, RunError):
                if self._read().startswith(self._owner):
                    self._file.truncate(0)
        with contextlib.suppress(OSError):
            self._file.close()

    def _take(self) -> None:
        state, holder = self._try_to_lock(), self._read()
        on_this_host = holder.startswith(self._kernel)
        if state == "held by another" and (on_this_host or not holder):
            raise self._in_use(holder)
        if holder and not (state == "ours" and on_this_host):
            self._outwait(holder, EXPIRY_SECONDS * (_EXPIRIES_FOR_A_SERVER if state == "held by another" else 1))
        self._write(0)

    def _try_to_lock(self) -> Literal["ours", "held by another", "not supported"]:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return "held by another"
        except OSError:
            return "not supported"
        return "ours"

    def _outwait(self, holder: str, seconds: float) -> None:
        """Return once `holder` has left, or has stood still for the expiry and its lock is free."""
        log.info("waiting up to %g s to see whether %s still runs", seconds, _who(holder))
        for look in range(1, round(seconds / EXPIRY_SECONDS * _LOOKS_PER_EXPIRY) + 1):
            time.sleep(EXPIRY_SECONDS / _LOOKS_PER_EXPIRY)
            check_for_preemption()
            now = self._read()
            if now and now != holder:
                raise self._in_use(now)
            if (not now or look >= _LOOKS_PER_EXPIRY) and self._try_to_lock() != "held by another":
                return
        raise self._in_use(holder)

    def _in_use(self, holder: str) -> InputError:
        return InputError(f"run.dir: {self._path.parent} is in use by {_who(holder)}")

    def _beat(self) -> None:
        for beat in itertools.count(1):
            if self._released.wait(EXPIRY_SECONDS / _BEATS_PER_EXPIRY):
                return
            with contextlib.suppress(OSError, RunError):  # it may pass; if it lasts, the run's own `check` says so
                self.check()
                self._write(beat)

    def _write(self, beat: int) -> None:
        """In place and at one length, so that a reader never finds it empty."""
        with self._path.open("r+") as file:
            file.write(f"{self._owner}\n{beat:12}\n")
            file.truncate()

    def _read(self) -> str:
        for pause in _READ_PAUSES:
            with contextlib.suppress(OSError):
                return self._path.read_text(errors="replace")
            time.sleep(pause)
        try:
            return self._path.read_text(errors="replace")
        except OSError as error:
            raise RunError(f"cannot read {self._path}: {error.strerror}") from None


def _who(holder: str) -> str:
    return holder.partition("\n")[0].split(" ", 2)[-1] or "another run"
