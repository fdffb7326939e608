"""Deltas on the wire, and the holders' side of them: a publisher finds them, and a relay passes them on.

A reply is `Ok`, then a header and a body for each batch, and a header that ends it.
"""

import struct
from collections.abc import Iterable, Iterator

import numpy as np
import torch
import xxhash

from shardwise.base.wire import Channel, Message, Ok
from shardwise.errors import SyncError
from shardwise.weights import device
from shardwise.weights.transport import changes, sums
from shardwise.weights.transport.host import Array, host_array
from shardwise.weights.transport.packing import Packed
from shardwise.weights.transport.proof import gather_comparable
from shardwise.weights.transport.protocol import GATE_SHARE, Index, Seconds, Snapshot, Source
from shardwise.weights.transport.routes import Routes
from shardwise.weights.transport.shelf import BatchDelta, leading

_HEADER = struct.Struct("<BIQ")  # the kind, the length of the body, and the checksum of the result
_END, _CODED, _WHOLE = range(3)
# With more changes than one in this many bytes, coding a batch takes longer than sending it at 1 Gbit/s.
_BYTES_A_CHANGE = 16


class FindDeltas(Message, frozen=True, tag="FindDeltas"):
    """Ask a publisher rank for a route's batches from `start` on. Without a base each comes whole."""

    route: Index
    snapshot: Snapshot
    start: Index
    room: Index | None  # the reply ends before the batch whose body would pass this many bytes in all
    summed: bool  # the checksums are those that an accelerator can compute, and not XXH3


class LendDeltas(Message, frozen=True, tag="LendDeltas"):
    """Ask a relay for the deltas that it has kept. The reply ends before the first that it lacks."""

    keys: list[bytes]
    snapshot: Snapshot
    base: str
    room: Index
    patience: Seconds


def serve_found(request: FindDeltas, source: Source, routes: Routes, channel: Channel) -> None:
    on, snapshot = next(iter(source.devices), device.HOST), request.snapshot
    news = routes.packed(request.route, snapshot.slot, on)
    olds = None if snapshot.base is None else routes.packed(request.route, snapshot.base, on, role="base")
    casts = routes.casts(request.route)
    found = (
        _find(olds[at] if olds else None, news[at], casts[at], request.summed) for at in range(request.start, len(news))
    )
    _send(channel, found, request.room)


def serve_lent(request: LendDeltas, source: Source, channel: Channel) -> None:
    if source.shelf is None:
        raise SyncError("this holder is no relay")
    shelf = source.shelf(request.snapshot, request.patience * GATE_SHARE)
    same_step = (shelf.stamp, shelf.base) == (request.snapshot.stamp, request.base)
    _send(channel, leading(shelf.deltas, request.keys) if same_step else [], request.room)


def receive(channel: Channel, most_bytes: int, into: Array | None = None) -> Iterator[BatchDelta]:
    """The batches of a reply, after its `Ok`, of at most `most_bytes` each. With `into`, each overwrites the last."""
    header = bytearray(_HEADER.size)
    while True:
        channel.read_into(header)
        kind, length, digest = _HEADER.unpack(header)
        if kind == _END:
            return
        if kind not in (_CODED, _WHOLE) or length > most_bytes:
            raise SyncError(f"malformed delta from {channel.peer}")
        body = np.empty(length, np.uint8) if into is None else into[:length]
        channel.read_into(body)
        yield BatchDelta(kind == _WHOLE, digest, body)


def crossed(delta: BatchDelta) -> int:
    """The bytes that it takes on the wire."""
    return _HEADER.size + int(delta.body.nbytes)


def unsigned(checksum: int) -> int:
    return checksum % 2**64


def _find(old: Packed | None, new: Packed, cast: bool, summed: bool) -> BatchDelta:
    gather_comparable(new, cast)
    digest = unsigned(int(sums.checksum(new.flat))) if summed else _xxh3(new.flat)
    if old:
        gather_comparable(old, cast)
        found = changes.find(old.flat, new.flat, most=max(1, new.flat.nbytes // _BYTES_A_CHANGE))
        if found and len(coded := changes.encode(found)) < new.flat.nbytes:
            return BatchDelta(False, digest, np.frombuffer(coded, np.uint8))
    return BatchDelta(True, digest, _on_host(new.flat))


def _xxh3(flat: torch.Tensor) -> int:
    return xxhash.xxh3_64_intdigest(_on_host(flat).data)


def _on_host(flat: torch.Tensor) -> Array:
    return host_array(flat).view(np.uint8) if flat.is_cpu else flat.view(torch.uint8).cpu().numpy()


def _send(channel: Channel, deltas: Iterable[BatchDelta], room: int | None) -> None:
    channel.send(Ok())
    used = 0
    for delta in deltas:
        used += delta.body.nbytes
        if room is not None and used > room:
            break
        header = _HEADER.pack(_WHOLE if delta.whole else _CODED, delta.body.nbytes, delta.digest)
        channel.write_parts([memoryview(header), delta.body.data])
    channel.write(_HEADER.pack(_END, 0, 0))
