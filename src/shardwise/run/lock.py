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

from shardwise.errors import InputError, RunError
from shardwise.transport.address import kernel_id

EXPIRY_SECONDS = 30.0
_BEATS_PER_EXPIRY = 10

log = logging.getLogger(__name__)


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self._path = folder / ".lock"
        self._kernel = kernel_id()
        self._owner = f"{self._kernel} {secrets.token_hex(8)} process {os.getpid()} on {socket.gethostname()}"
        self._file = self._path.open("a")
        try:
            self._take()
        except BaseException:
            self._file.close()
            raise
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="shardwise-lock", daemon=True)
        self._heart.start()

    def check(self) -> None:
        """A run that stood still for too long may have lost the folder, and must not write to it."""
        if not (holder := self._read()).startswith(self._owner):
            raise RunError(f"{self._path.parent} has been taken over by {_who(holder)}")

    def release(self) -> None:
        self._released.set()
        self._heart.join()
        with contextlib.suppress(OSError, RunError):
            self.check()
            self._file.truncate(0)
        self._file.close()

    def _take(self) -> None:
        in_use = f"run.dir: {self._path.parent} is in use by"
        locked = True
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{in_use} {_who(self._read())}") from None
        except OSError:
            locked = False  # this file system has no locks
        holder = self._read()
        if holder and not (locked and holder.startswith(self._kernel)):
            log.info("waiting up to %g s to see whether %s still runs", EXPIRY_SECONDS, _who(holder))
            for _ in range(4 * _BEATS_PER_EXPIRY):
                time.sleep(EXPIRY_SECONDS / (4 * _BEATS_PER_EXPIRY))
                if not (now := self._read()):
                    break
                if now != holder:
                    raise InputError(f"{in_use} {_who(now)}")
        self._write(0)

    def _beat(self) -> None:
        for beat in itertools.count(1):
            if self._released.wait(EXPIRY_SECONDS / _BEATS_PER_EXPIRY):
                return
            with contextlib.suppress(OSError, RunError):
                self.check()
                self._write(beat)

    def _write(self, beat: int) -> None:
        """In place and at one length, so that a reader never finds it empty."""
        with self._path.open("r+") as file:
            file.write(f"{self._owner}\n{beat:12}\n")
            file.truncate()

    def _read(self) -> str:
        return self._path.read_text(errors="replace")


def _who(holder: str) -> str:
    return holder.partition("\n")[0].split(" ", 2)[-1] or "another run"
