"""The transports by name."""

from collections.abc import Callable

from shardwise.transport import group, nixl, shm, tcp
from shardwise.transport.protocol import Holder, Link, Reader

Opener = Callable[[Holder, Reader], Link]


def _best(holder: Holder, reader: Reader) -> Link:
    if shm.can_map(holder):
        return shm.SharedMemoryLink(holder, reader)
    if holder.endpoint.rdma and nixl.has_rdma():
        return nixl.NixlLink(holder, reader)
    return tcp.TcpLink(holder, reader)


TRANSPORTS: dict[str, Opener] = {
    "auto": _best,
    "shm": shm.SharedMemoryLink,
    "tcp": tcp.TcpLink,
    "nixl": nixl.NixlLink,
    "group": group.GroupLink,
}
