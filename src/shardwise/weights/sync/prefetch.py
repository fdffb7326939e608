"""Fetch a version in the background, while an engine goes on serving the one before it."""

import logging

from shardwise.base import threads
from shardwise.errors import SyncError
from shardwise.weights.sync.connection import Connection

log = logging.getLogger(__name__)


class Prefetch:
    """An engine starts it, asks between its steps whether it has ended, and then pauses for the pull."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._job: threads.Job[None] | None = None

    def start(self, address: str, version: int, timeout: float) -> None:
        self._job = threads.start("fetch", self._fetch, address, version, timeout, errors_to=threads.RESULT)

    def has_ended(self) -> bool:
        """Raises the error of a fetch that has failed."""
        if self._job and self._job.done():
            job, self._job = self._job, None
            job.result()
        return self._job is None

    def _fetch(self, address: str, version: int, timeout: float) -> None:
        try:
            self._connection.fetch(address, version, timeout)
        except SyncError as error:  # as when a newer version has taken its place; the pull says if more is wrong
            log.debug("version %d was not fetched ahead: %s", version, error)
