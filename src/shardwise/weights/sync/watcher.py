"""Learn of a publisher's versions without reading them."""

import contextlib

from shardwise.errors import DeadlineError
from shardwise.weights.sync import messages as m
from shardwise.weights.sync.client import CatalogClient
from shardwise.weights.transport import address as addresses


class Watcher:
    def __init__(self, address: str, name: str) -> None:
        where = addresses.parse(address)
        join = m.JoinAsReader(name, "none", None)
        self._session = CatalogClient(where, addresses.secret_for(None, where[0]), lambda: join, lambda _: None)

    def newest(self, timeout: float, other_than: m.Stamp | None = None) -> m.Stamp | None:
        """None if there is no such version in time. A restarted publisher's version counts, even if it is lower."""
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
