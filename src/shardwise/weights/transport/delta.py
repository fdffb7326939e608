"""The reader's side of deltas: receive and decode them ahead, then apply and prove them where the weights are."""

from collections.abc import Iterator
from itertools import chain

import torch

from shardwise.base.wire import Ok
from shardwise.errors import SyncError
from shardwise.weights import device
from shardwise.weights.transport import changes, delta_stream, sums
from shardwise.weights.transport.host import host_array
from shardwise.weights.transport.packing import Packed
from shardwise.weights.transport.proof import ProofLink, is_cast
from shardwise.weights.transport.protocol import Holder, Reader, Snapshot
from shardwise.weights.transport.routes import Route
from shardwise.weights.transport.shelf import BatchDelta, DecodedChanges, leading


class DeltaLink(ProofLink):
    can_fetch = True

    def __init__(self, holder: Holder, reader: Reader) -> None:
        super().__init__(holder, reader)
        self._summed = bool(reader.devices)
        if reader.devices:  # each batch costs some twenty launches there, so they are few and large
            self.lanes, self.on, self.turns = 1, next(iter(reader.devices)), 1
            self.buffers = reader.lanes.wide_buffers

    def fetch(self, route: Route, snapshot: Snapshot, room: int) -> int:
        """Coded deltas have the first call on the room, as they save the most time for each byte."""
        shelf, keys = self.reader.shelf, self._keys(route)
        decoded: list[tuple[bytes, int]] = []
        used = crossed = 0
        for delta, key, packed in zip(self._gather(route, snapshot, room), keys, route.packed, strict=False):
            shelf.deltas[key] = delta
            used += delta.body.nbytes
            crossed += delta_stream.crossed(delta)
            if _has_changes(delta):
                shelf.decoded[key] = ready = _decode(delta, packed)
                decoded.append((key, ready.nbytes))
                used += ready.nbytes
            while used > room and decoded:
                dropped, nbytes = decoded.pop()
                shelf.decoded.pop(dropped, None)
                used -= nbytes
        device.finish_copies(self.reader.devices)
        return crossed

    def run(self, route: Route, snapshot: Snapshot) -> int:
        shelf, keys = self.reader.shelf, self._keys(route)
        kept = leading(shelf.deltas, keys)
        deltas = chain(kept, self._ask(route, snapshot, len(kept), None))
        ours: list[int] = []
        queued: list[torch.Tensor] = []  # checksums on an accelerator
        theirs, crossed = [], 0
        for delta, key, batch, packed in zip(deltas, keys, route.reads, route.packed, strict=False):
            _apply(delta, shelf.decoded.get(key), packed, is_cast(batch))
            if self._summed:
                queued.append(sums.checksum(packed.flat))
            else:
                ours.append(packed.digest())
            theirs.append(delta.digest)
            crossed += delta_stream.crossed(delta)
        if len(theirs) < len(keys):
            raise SyncError(f"malformed delta from {self.holder.name}: it ends early")
        if queued:  # the only wait for the accelerator
            ours = list(map(delta_stream.unsigned, torch.stack(queued).tolist()))
        self.compare(route, ours, theirs)
        return crossed - sum(map(delta_stream.crossed, kept))  # those were counted by the fetch

    def _keys(self, route: Route) -> list[bytes]:
        """A delta is of use only to a reader that computes the same kind of checksum."""
        return [key + bytes([self._summed]) for key in route.keys]

    def _gather(self, route: Route, snapshot: Snapshot, room: int) -> Iterator[BatchDelta]:
        """The route's first deltas, from a relay as far as it has them, and then from the publisher."""
        borrowed = self.reader.shelf.borrow(self._keys(route), room)
        left = room - sum(delta.body.nbytes for delta in borrowed)
        return chain(borrowed, self._ask(route, snapshot, len(borrowed), max(left, 0)))

    def _ask(self, route: Route, snapshot: Snapshot, start: int, room: int | None) -> Iterator[BatchDelta]:
        """The request goes out at once, so the publisher works while we do. Without `room` nothing is kept."""
        if start >= len(route.packed):
            return iter(())
        request = delta_stream.FindDeltas(route.number, snapshot, start, room, self._summed)
        route.channel.call(request, Ok, self.reader.patience)
        passing = host_array(self.buffers.get(("delta", route.lane))) if room is None else None
        return delta_stream.receive(route.channel, self.buffers.nbytes, passing)


def _has_changes(delta: BatchDelta) -> bool:
    return not delta.whole and len(delta.body) > 0


def _decode(delta: BatchDelta, packed: Packed) -> DecodedChanges:
    flat = packed.flat
    places, steps = changes.decode(delta.body, len(flat), flat.dtype)
    if flat.is_cpu:
        return DecodedChanges(places, steps.view(f"u{flat.itemsize}"))
    return DecodedChanges(*(device.upload(torch.from_numpy(each), flat.device) for each in (places, steps)))


@torch.inference_mode()
def _apply(delta: BatchDelta, decoded: DecodedChanges | None, packed: Packed, cast: bool) -> None:
    """Leave the new values both in the tensors and in `packed.flat`. On an accelerator this is only queued."""
    flat = packed.flat
    if delta.whole:
        if delta.body.nbytes != flat.nbytes:
            raise SyncError(f"malformed delta: {delta.body.nbytes} bytes for a batch of {flat.nbytes}")
        flat.view(torch.uint8).copy_(torch.from_numpy(delta.body))
    else:
        packed.start_gather()
        if cast:
            packed.unify_nans()
        if not _has_changes(delta):
            return
        places, steps = decoded or _decode(delta, packed)
        bits = packed.bits if flat.is_cpu else changes.bits_of(flat)
        bits[places] += steps
    packed.start_scatter()
