"""One run to a folder.

The lock is filelock's lease: a file that its owner keeps touching, which works also where a shared file system carries
no kernel locks. A dead owner's lease is taken at once on its own host, and from another once it has stood still.
"""

import contextlib
import logging
from pathlib import Path

import filelock

from shardwise.errors import InputError, RunError
from shardwise.rl.workers.preemption import check_for_preemption

NAME = ".lease"  # not the first release's `.lock`, which is left empty, and which filelock would then never take
EXPIRY_SECONDS = 30.0
_BEATS_PER_EXPIRY = 30

log = logging.getLogger(__name__)


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self._path = folder / NAME
        self._lease = filelock.SoftFileLease(
            self._path,
            lease_duration=EXPIRY_SECONDS,
            heartbeat_interval=EXPIRY_SECONDS / _BEATS_PER_EXPIRY,
            thread_local=False,
        )
        try:
            self._take()
        except filelock.Timeout:
            raise InputError(f"run.dir: {folder} is in use by {self._owner()}") from None

    def check(self) -> None:
        """Raise if the lock is lost. A run that stood still for too long may have lost it, and must not write."""
        lease = self._lease
        if lease.compromise and lease.compromise.reason == "refresh-failed":
            raise RunError(f"cannot renew the lock {self._path}: {lease.compromise.error}")
        owner = lease.owner  # None also if it cannot be read just now
        if owner and owner.token != lease.token:
            raise RunError(f"{self._path.parent} has been taken over by {self._owner()}")
        if lease.compromise or self._is_gone():
            raise RunError(f"{self._path.parent} has been taken over by another run, or its {NAME} was removed")

    def release(self) -> None:
        with contextlib.suppress(OSError):  # it will expire
            self._lease.release()

    def _take(self) -> None:
        """Wait for another's lease to expire, but give up as soon as its owner renews it."""
        with contextlib.suppress(filelock.Timeout):
            self._lease.acquire(blocking=False)
            return
        log.info("waiting up to %g s to see whether %s still runs", EXPIRY_SECONDS, self._owner())
        seen = set()

        def is_renewed() -> bool:
            check_for_preemption()
            with contextlib.suppress(FileNotFoundError):
                seen.add(self._path.stat().st_mtime_ns)
            return len(seen) > 1

        self._lease.acquire(timeout=1.5 * EXPIRY_SECONDS, cancel_check=is_renewed)

    def _is_gone(self) -> bool:
        with contextlib.suppress(OSError):  # a fault that lasts ends the lease's renewal
            return not self._path.exists()
        return False

    def _owner(self) -> str:
        owner = self._lease.owner
        if owner is None:
            return f"a run that left no name (if there is none, remove {self._path})"
        return f"process {owner.pid} on {owner.hostname.partition('?')[0]}"  # what follows is its PID namespace
