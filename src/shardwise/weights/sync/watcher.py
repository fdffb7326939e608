"""Learn of a publisher's versions without reading them."""

import contextlib

from shardwise.errors import DeadlineError
from shardwise.weights.sync import messages as m
from shardwise.weights.sync.arguments import names_a_store
from shardwise.weights.sync.bucket.folder import Folder
from shardwise.weights.sync.client import CatalogClient
from shardwise.weights.transport import address as addresses


class Watcher:
    def __init__(self, address: str, name: str) -> None:
        self._source = _FolderWatcher(address) if names_a_store(address) else _CatalogWatcher(address, name)

    def newest(self, timeout: float, other_than: m.Stamp | None = None) -> m.Stamp | None:
        """None if there is no such version in time. A restarted publisher's version counts, even if it is lower."""
        return self._source.newest(timeout, other_than)

    def close(self) -> None:
        self._source.close()


class _FolderWatcher:
    def __init__(self, url: str) -> None:
        self._folder = Folder(url)

    def newest(self, timeout: float, other_than: m.Stamp | None) -> m.Stamp | None:
        # In this order, so that a store which does not answer is still an error.
        with self._folder.as_sync_errors(), contextlib.suppress(DeadlineError):
            return self._folder.wait_for(None, False, timeout, other_than)
        return None

    def close(self) -> None:
        """A store keeps nothing for its readers."""


class _CatalogWatcher:
    def __init__(self, address: str, name: str) -> None:
        where = addresses.parse(address)
        join = m.JoinAsReader(name, "none", None)
        self._session = CatalogClient(where, addresses.secret_for(None, where[0]), lambda: join, lambda _: None)

    def newest(self, timeout: float, other_than: m.Stamp | None) -> m.Stamp | None:
        with contextlib.suppress(DeadlineError):
            stamp = self._glance(None, timeout)
            return self._glance(stamp.version + 1, timeout) if stamp == other_than else stamp
        return None

    def close(self) -> None:
        self._session.close()

    def _glance(self, at_least: int | None, timeout: float) -> m.Stamp:
        lease = self._session.acquire(m.Acquire(at_least, False, timeout, None, 0))
        self._session.release(m.Release("untouched"))
        return lease.stamp
