"""Serve deltas to readers of the first release, in the coding that they know.

Each batch is a header and then either all its bytes, or: the number of changes in each block of
65,536 elements, each change's 16-bit place in its block, and the new values.
"""

import struct

import numpy as np

from shardwise.base.wire import Channel, Message, Ok
from shardwise.weights.transport.host import Array
from shardwise.weights.transport.proof import gather_comparable
from shardwise.weights.transport.protocol import Index
from shardwise.weights.transport.routes import Routes

_BLOCK = 1 << 16
_HEADER = struct.Struct("<iQ")  # changes, or _WHOLE; the checksum of the result
_WHOLE = -1


class FirstPatch(Message, frozen=True, tag="Patch"):
    route: Index
    slot: Index
    base: Index


def serve_patch(request: FirstPatch, routes: Routes, channel: Channel) -> None:
    news = routes.packed(request.route, request.slot)
    olds = routes.packed(request.route, request.base, role="base")
    channel.send(Ok())
    for old, new, cast in zip(olds, news, routes.casts(request.route), strict=True):
        gather_comparable(old, cast)
        gather_comparable(new, cast)
        if delta := _encode(old.bits, new.bits):
            channel.write(_HEADER.pack(delta[0], new.digest()) + delta[1])
        else:
            channel.write(_HEADER.pack(_WHOLE, new.digest()))
            channel.write(new.bytes)


def _encode(old: Array, new: Array) -> tuple[int, bytes] | None:
    """The number of changes and their encoding; None if that would not save half the bytes."""
    differs = old != new
    changes, blocks = int(np.count_nonzero(differs)), -(-len(new) // _BLOCK)
    if not changes:
        return 0, b""
    if 4 * blocks + changes * (2 + new.itemsize) > new.nbytes // 2:
        return None
    places = np.flatnonzero(differs)
    counts = np.diff(np.searchsorted(places, np.arange(blocks + 1) * _BLOCK))
    return changes, counts.astype("<u4").tobytes() + places.astype("<u2").tobytes() + new[places].tobytes()
