"""The transports by name."""

import logging
from collections.abc import Callable
from typing import TypeVar

from shardwise.base.wire import ConnectionLostError
from shardwise.errors import DeadlineError, SyncError
from shardwise.weights.transport import group, nixl, shm, tcp
from shardwise.weights.transport.packing import Read
from shardwise.weights.transport.protocol import Holder, Link, Reader, Task

Opener = Callable[[Holder, Reader], Link]
Result = TypeVar("Result")

log = logging.getLogger(__name__)


class _BestLink:
    """Shared memory or RDMA where both sides offer it. If that cannot be set up, TCP, with a warning."""

    def __init__(self, holder: Holder, reader: Reader) -> None:
        self._holder, self._reader = holder, reader
        self._links: list[Link] = []  # the last takes new work
        self.name = "tcp"
        if shm.can_map(holder):
            self._attempt("shared memory", lambda: self._add(shm.SharedMemoryLink))
        elif holder.endpoint.rdma and nixl.has_rdma():
            self._attempt("NIXL", lambda: self._add(nixl.NixlLink))
        else:
            self._add(tcp.TcpLink)

    def prepare(self, reads: list[Read]) -> list[Task]:
        tasks = None
        if not isinstance(self._links[-1], tcp.TcpLink):
            tasks = self._attempt(self.name, lambda: self._links[-1].prepare(reads))
        return self._links[-1].prepare(reads) if tasks is None else tasks

    def interrupt(self) -> None:
        for link in self._links:
            link.interrupt()

    def close(self) -> None:
        for link in self._links:
            link.close()

    def _add(self, opener: Opener) -> None:
        self._links.append(opener(self._holder, self._reader))
        self.name = self._links[-1].name

    def _attempt(self, way: str, work: Callable[[], Result]) -> Result | None:
        """None if it failed, and TCP has taken over."""
        try:
            return work()
        except (ConnectionLostError, DeadlineError):
            raise  # the holder has gone, and no other way would reach it
        except SyncError as error:
            log.warning("weights come over TCP, which is slower, as %s cannot be used: %s", way, error)
            self._add(tcp.TcpLink)
            return None


TRANSPORTS: dict[str, Opener] = {
    "auto": _BestLink,
    "shm": shm.SharedMemoryLink,
    "tcp": tcp.TcpLink,
    "nixl": nixl.NixlLink,
    "group": group.GroupLink,
}
