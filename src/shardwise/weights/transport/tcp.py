"""Between hosts: raw bytes on several streams, straight from and into contiguous host memory."""

from bisect import bisect_right
from itertools import accumulate

import numpy as np

from shardwise.base.wire import Channel, Message, Ok
from shardwise.weights.transport.host import Array
from shardwise.weights.transport.packing import Packed, gathered, scattering
from shardwise.weights.transport.protocol import GATE_SHARE, Index, Seconds, Snapshot, Source
from shardwise.weights.transport.routes import Route, RoutedLink, Routes
from shardwise.weights.transport.shelf import leading


class Fetch(Message, frozen=True, tag="Fetch"):
    """Answered by `Ok`, the bytes of each batch from `start` to `stop`, and a second `Ok` if the snapshot lasted."""

    route: Index
    snapshot: Snapshot
    patience: Seconds
    start: Index = 0
    stop: Index | None = None


def serve_fetch(request: Fetch, source: Source, routes: Routes, channel: Channel) -> None:
    source.gate(request.snapshot, request.patience * GATE_SHARE)
    route = routes.packed(request.route, request.snapshot.slot, turns=routes.turns, in_runs=True)
    channel.send(Ok())
    for packed in gathered(route[request.start : request.stop], routes.turns):
        if packed.runs:
            _send_in_place(packed, source, channel)
        else:
            channel.write(packed.bytes)
    source.gate(request.snapshot, 0)
    channel.send(Ok())


def _send_in_place(packed: Packed, source: Source, channel: Channel) -> None:
    (address, nbytes), *others = packed.runs
    if not others and (arena := source.arena_of(address, nbytes)):
        # The kernel sends the pages themselves. The reader's lease keeps them as they are until it has them.
        channel.write_file(arena.descriptor, address - arena.address, nbytes)
    else:
        channel.write_parts(packed.parts)


def _fill(packed: Packed, body: Array) -> None:
    start = 0
    for part in packed.parts if packed.runs else [packed.bytes]:
        np.asarray(part)[:] = body[start : start + len(part)]
        start += len(part)


class TcpLink(RoutedLink):
    can_fetch = in_runs = True

    def fetch(self, route: Route, snapshot: Snapshot, room: int) -> int:
        sizes = [packed.nbytes for packed in route.packed]
        count = bisect_right(list(accumulate(sizes)), room)
        if count:
            self._ask(route, snapshot, 0, count)
            for key, nbytes in zip(route.keys[:count], sizes, strict=False):
                self.reader.shelf.batches[key] = body = np.empty(nbytes, np.uint8)
                route.channel.read_into(body)
            route.channel.receive(Ok)
        return sum(sizes[:count])

    def run(self, route: Route, snapshot: Snapshot) -> int:
        kept = leading(self.reader.shelf.batches, route.keys) if self.reader.shelf.batches else []
        rest = route.packed[len(kept) :]
        if rest:
            self._ask(route, snapshot, len(kept), None)
        for packed, body in zip(scattering(route.packed[: len(kept)], self.turns), kept, strict=True):
            _fill(packed, body)
        if rest:
            self._receive(rest, route.channel)
        return sum(packed.nbytes for packed in rest)

    def _ask(self, route: Route, snapshot: Snapshot, start: int, stop: int | None) -> None:
        patience = self.reader.patience
        route.channel.call(Fetch(route.number, snapshot, patience, start, stop), Ok, patience)

    def _receive(self, batches: list[Packed], channel: Channel) -> None:
        for packed in scattering(batches, self.turns):
            if packed.runs:
                channel.read_parts(packed.parts)
            else:
                channel.read_into(packed.bytes)
        channel.receive(Ok)
