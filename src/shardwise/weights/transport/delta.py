"""Send only the elements whose bits differ between a holder's two slots.

Each batch is a header and then either all its bytes, or: the number of changes in each block of
65,536 elements, each change's 16-bit place in its block, and the new values.
"""

import struct
from itertools import accumulate, pairwise

import numpy as np

from shardwise.base.wire import Channel, Message, Ok
from shardwise.errors import SyncError
from shardwise.weights.transport.host import Array, host_array
from shardwise.weights.transport.proof import ProofLink, gather_comparable, is_cast
from shardwise.weights.transport.protocol import Index, Snapshot
from shardwise.weights.transport.routes import Route, Routes

_BLOCK = 1 << 16
_HEADER = struct.Struct("<iQ")  # changes, or _WHOLE; the checksum of the result
_WHOLE = -1


class Patch(Message, frozen=True, tag="Patch"):
    route: Index
    slot: Index
    base: Index


def encoded_bytes(changes: int, bits: Array) -> int:
    return 4 * _blocks(bits) + changes * (2 + bits.itemsize) if changes else 0


def encode(old: Array, new: Array) -> tuple[int, bytes] | None:
    """The number of changes and their encoding; None if that would not save half the bytes."""
    differs = old != new
    changes = int(np.count_nonzero(differs))
    if not changes:
        return 0, b""
    if encoded_bytes(changes, new) > new.nbytes // 2:
        return None
    places = np.flatnonzero(differs)
    counts = np.diff(np.searchsorted(places, np.arange(_blocks(new) + 1) * _BLOCK))
    return changes, counts.astype("<u4").tobytes() + places.astype("<u2").tobytes() + new[places].tobytes()


def apply(bits: Array, changes: int, encoded: Array) -> None:
    counts_end = 4 * _blocks(bits)
    places = encoded[counts_end : counts_end + 2 * changes].view("<u2")
    values = encoded[counts_end + 2 * changes :].view(bits.dtype)
    bounds = accumulate(encoded[:counts_end].view("<u4").tolist(), initial=0)
    try:
        for block, (start, stop) in enumerate(pairwise(bounds)):
            bits[block * _BLOCK :][places[start:stop]] = values[start:stop]
    except IndexError:
        raise SyncError("malformed delta") from None


def serve_patch(request: Patch, routes: Routes, channel: Channel) -> None:
    news = routes.packed(request.route, request.slot)
    olds = routes.packed(request.route, request.base, role="base")
    channel.send(Ok())
    for old, new, cast in zip(olds, news, routes.casts(request.route), strict=True):
        gather_comparable(old, cast)
        gather_comparable(new, cast)
        if delta := encode(old.bits, new.bits):
            channel.write(_HEADER.pack(delta[0], new.digest()) + delta[1])
        else:
            channel.write(_HEADER.pack(_WHOLE, new.digest()))
            channel.write(new.bytes)


class DeltaLink(ProofLink):
    def run(self, route: Route, snapshot: Snapshot) -> int:
        assert snapshot.base is not None
        channel = route.channel
        channel.call(Patch(route.number, snapshot.slot, snapshot.base), Ok, self.reader.patience)
        spare = host_array(self.reader.lanes.buffers.get(("delta", route.lane)))
        header = bytearray(_HEADER.size)
        ours, theirs, nbytes = [], [], 0
        for batch, packed in zip(route.reads, route.packed, strict=True):
            channel.read_into(header)
            changes, digest = _HEADER.unpack(header)
            body = packed.bytes if changes == _WHOLE else spare[: encoded_bytes(changes, packed.bits)]
            channel.read_into(body)
            if changes != _WHOLE:
                gather_comparable(packed, is_cast(batch))
            if changes > 0:
                apply(packed.bits, changes, body)
            if changes:
                packed.scatter()
            ours.append(packed.digest())
            theirs.append(digest)
            nbytes += _HEADER.size + body.nbytes
        self.compare(route, ours, theirs)
        return nbytes


def _blocks(bits: Array) -> int:
    return -(-len(bits) // _BLOCK)
