"""A route is a list of batches that a reader defines once on a connection, and then asks for by number."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import msgspec
import torch
import xxhash

from shardwise.base.wire import Channel, Message, Ok
from shardwise.errors import SyncError
from shardwise.weights import device
from shardwise.weights.adapters.describe import cut
from shardwise.weights.layout import Box
from shardwise.weights.layout.dtypes import DTYPES
from shardwise.weights.transport.lanes import MAX_BATCH_BYTES, MAX_WIDE_BATCH_BYTES, Buffers
from shardwise.weights.transport.packing import Packed, Read, batches
from shardwise.weights.transport.protocol import Holder, Index, Reader, Snapshot, Source, Task


class Parcel(NamedTuple):
    dtype: str  # on the wire
    parts: list[tuple[Index, Box]]  # pieces, and boxes counted from their corners

    @property
    def nbytes(self) -> int:
        return sum(box.numel for _, box in self.parts) * DTYPES[self.dtype].itemsize


class Define(Message, frozen=True, tag="Define"):
    route: Index
    batches: list[Parcel]
    wide: bool = False  # the reader has an accelerator, and may ask for larger batches


class Routes:
    """The holder's side of one connection."""

    def __init__(self, source: Source, most_bytes: int = MAX_BATCH_BYTES) -> None:
        self._source, self._most_bytes = source, most_bytes
        self._batches: dict[int, list[Parcel]] = {}
        self._packed: dict[object, list[Packed]] = {}
        self._buffers = Buffers(MAX_BATCH_BYTES, source.devices)
        self.turns = self._buffers.turns

    def define(self, request: Define) -> None:
        if request.route in self._batches:
            raise SyncError(f"route {request.route} is already defined")
        for batch in request.batches:
            self._check(batch, MAX_WIDE_BATCH_BYTES if request.wide else self._most_bytes)
        self._batches[request.route] = request.batches
        if (largest := max((batch.nbytes for batch in request.batches), default=0)) > self._buffers.nbytes:
            self._buffers = Buffers(largest, self._source.devices)

    def packed(
        self,
        route: int,
        slot: int,
        on: torch.device = device.HOST,
        role: str = "batch",
        turns: int = 1,
        *,
        in_runs: bool = False,
    ) -> list[Packed]:
        """A route's batches in one slot. They take turns in that many buffers."""
        if route not in self._batches or slot >= len(self._source.slots):
            raise SyncError(f"there is no route {route} to slot {slot}")
        key = route, slot, on, role, turns, in_runs
        if key not in self._packed:
            views = self._source.slots[slot]
            self._packed[key] = [
                self._buffers.pack(
                    [cut(views[piece], box) for piece, box in batch.parts],
                    device.dtype_named(batch.dtype),
                    role,
                    at % turns,
                    on,
                    in_runs=in_runs,
                )
                for at, batch in enumerate(self._batches[route])
            ]
        return self._packed[key]

    def casts(self, route: int) -> list[bool]:
        return [self._source.pieces[batch.parts[0][0]].dtype != batch.dtype for batch in self._batches[route]]

    def _check(self, batch: Parcel, most_bytes: int) -> None:
        pieces = self._source.pieces
        if batch.dtype not in DTYPES or not batch.parts:
            raise SyncError("malformed batch")
        for piece, box in batch.parts:
            if piece >= len(pieces) or not box.fits(pieces[piece].box.size) or not box.numel:
                raise SyncError(f"there is no box {box} of piece {piece}")
        if batch.nbytes > most_bytes:
            raise SyncError(f"a batch is over the limit of {most_bytes} bytes")


@dataclass
class Route:
    """The reader's side of one route."""

    channel: Channel
    number: int
    lane: int
    reads: list[list[Read]]  # by batch
    packed: list[Packed]

    @cached_property
    def keys(self) -> list[bytes]:
        """For each batch, a name that is the same on every reader which wants those elements in those dtypes."""
        return [
            xxhash.xxh3_128_digest(
                msgspec.msgpack.encode([str(batch[0].target.dtype), *((r.name, r.corner, r.box) for r in batch)])
            )
            for batch in self.reads
        ]


class RoutedLink:
    """A link that deals its batches over one connection a lane. Subclasses say what happens on a route."""

    name = "tcp"
    can_fetch = False
    in_runs = False  # as for a `Packed`

    def __init__(self, holder: Holder, reader: Reader) -> None:
        self.holder, self.reader = holder, reader
        self.lanes, self.on = reader.lanes.count, device.HOST
        self.buffers = reader.lanes.buffers
        self.turns = self.buffers.turns
        self._channels: dict[int, Channel] = {}
        self._routes: dict[tuple[int, bytes], int] = {}  # by lane and encoded batches

    def wire_dtype(self, read: Read) -> torch.dtype:
        return read.dtype

    def run(self, route: Route, snapshot: Snapshot) -> int:
        raise NotImplementedError

    def fetch(self, route: Route, snapshot: Snapshot, room: int) -> int:
        raise NotImplementedError

    def prepare(self, reads: list[Read]) -> list[Task]:
        dealt: list[list[list[Read]]] = [[] for _ in range(self.lanes)]
        loads = [0] * self.lanes
        for batch in batches(reads, self.buffers.nbytes, self.wire_dtype):
            lane = loads.index(min(loads))
            dealt[lane].append(batch)
            loads[lane] += sum(read.nbytes for read in batch)
        return [self._task(lane, share) for lane, share in enumerate(dealt) if share]

    def interrupt(self) -> None:
        for channel in self._channels.values():
            channel.interrupt()

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    def _task(self, lane: int, share: list[list[Read]]) -> Task:
        if lane not in self._channels:
            self._channels[lane] = self.reader.dial(self.holder)
        wire, packed = [], []
        for at, batch in enumerate(share):
            dtype = self.wire_dtype(batch[0])
            wire.append(Parcel(device.dtype_name(dtype), [(read.piece, read.box) for read in batch]))
            targets = [read.target for read in batch]
            packed.append(self.buffers.pack(targets, dtype, lane, at % self.turns, self.on, in_runs=self.in_runs))
        route = Route(self._channels[lane], self._define(lane, wire), lane, share, packed)
        fetch = partial(self.fetch, route) if self.can_fetch else None
        return Task(lane, partial(self.run, route), fetch, sum(batch.nbytes for batch in packed))

    def _define(self, lane: int, wire: list[Parcel]) -> int:
        """The route's number. A reader whose tensors have moved asks for the same batches, and keeps it."""
        key = lane, msgspec.msgpack.encode(wire)
        if key not in self._routes:
            number = len(self._routes) + 1
            self._channels[lane].call(
                Define(number, wire, self.buffers.nbytes > MAX_BATCH_BYTES), Ok, self.reader.patience
            )
            self._routes[key] = number
        return self._routes[key]
