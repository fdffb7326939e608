"""A route is a list of batches that a reader defines once on a connection, and then asks for by number."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import NamedTuple

import torch

from shardwise import device
from shardwise.adapters.describe import cut
from shardwise.errors import SyncError
from shardwise.layout import Box
from shardwise.layout.dtypes import DTYPES
from shardwise.transport.lanes import MAX_BATCH_BYTES, Buffers
from shardwise.transport.packing import Packed, Read, batches
from shardwise.transport.protocol import Holder, Index, Reader, Snapshot, Source, Task
from shardwise.wire import Channel, Message, Ok


class Batch(NamedTuple):
    dtype: str  # on the wire
    parts: list[tuple[Index, Box]]  # pieces, and boxes counted from their corners


class Define(Message, frozen=True):
    route: Index
    batches: list[Batch]


class Routes:
    """The holder's side of one connection."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._batches: dict[int, list[Batch]] = {}
        self._packed: dict[object, list[Packed]] = {}
        self._buffers: Buffers | None = None

    def define(self, request: Define) -> None:
        if request.route in self._batches:
            raise SyncError(f"route {request.route} is already defined")
        for batch in request.batches:
            self._check(batch)
        self._batches[request.route] = request.batches

    def packed(self, route: int, slot: int, on: torch.device = device.HOST, role: str = "batch") -> list[Packed]:
        if route not in self._batches or slot >= len(self._source.slots):
            raise SyncError(f"there is no route {route} to slot {slot}")
        if (route, slot, role) not in self._packed:
            views = self._source.slots[slot]
            self._buffers = self._buffers or Buffers(MAX_BATCH_BYTES, pinned=bool(device.accelerators(views)))
            self._packed[route, slot, role] = [
                Packed(
                    [cut(views[piece], box) for piece, box in batch.parts],
                    device.dtype_named(batch.dtype),
                    self._buffers.lazy(role, on),
                    on,
                )
                for batch in self._batches[route]
            ]
        return self._packed[route, slot, role]

    def casts(self, route: int) -> list[bool]:
        return [self._source.pieces[batch.parts[0][0]].dtype != batch.dtype for batch in self._batches[route]]

    def _check(self, batch: Batch) -> None:
        pieces = self._source.pieces
        if batch.dtype not in DTYPES or not batch.parts:
            raise SyncError("malformed batch")
        for piece, box in batch.parts:
            if piece >= len(pieces) or not box.fits(pieces[piece].box.size) or not box.numel:
                raise SyncError(f"there is no box {box} of piece {piece}")
        if sum(prod(box.size) for _, box in batch.parts) * DTYPES[batch.dtype].itemsize > MAX_BATCH_BYTES:
            raise SyncError(f"a batch is over the limit of {MAX_BATCH_BYTES} bytes")


class Route(NamedTuple):
    """The reader's side of one route."""

    channel: Channel
    number: int
    lane: int
    reads: list[list[Read]]  # by batch
    packed: list[Packed]


class RoutedLink:
    """A link that deals its batches over one connection a lane. Subclasses say what happens on a route."""

    name = "tcp"

    def __init__(self, holder: Holder, reader: Reader) -> None:
        self.holder, self.reader = holder, reader
        self.lanes, self.on = reader.lanes.count, device.HOST
        self._channels: dict[int, Channel] = {}
        self._routes = 0

    def wire_dtype(self, read: Read) -> torch.dtype:
        return read.dtype

    def run(self, route: Route, snapshot: Snapshot) -> int:
        raise NotImplementedError

    def prepare(self, reads: list[Read]) -> list[Task]:
        dealt: list[list[list[Read]]] = [[] for _ in range(self.lanes)]
        loads = [0] * self.lanes
        for batch in batches(reads, self.reader.lanes.batch_bytes, self.wire_dtype):
            lane = loads.index(min(loads))
            dealt[lane].append(batch)
            loads[lane] += sum(read.nbytes for read in batch)
        return [Task(lane, self._task(lane, share)) for lane, share in enumerate(dealt) if share]

    def interrupt(self) -> None:
        for channel in self._channels.values():
            channel.interrupt()

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    def _task(self, lane: int, share: list[list[Read]]) -> Callable[[Snapshot], int]:
        if lane not in self._channels:
            self._channels[lane] = self.reader.dial(self.holder)
        self._routes += 1
        wire, packed = [], []
        for batch in share:
            dtype = self.wire_dtype(batch[0])
            wire.append(Batch(device.dtype_name(dtype), [(read.piece, read.box) for read in batch]))
            buffer = self.reader.lanes.buffers.lazy(lane, self.on)
            packed.append(Packed([read.target for read in batch], dtype, buffer, self.on))
        self._channels[lane].call(Define(self._routes, wire), Ok, self.reader.patience)
        return partial(self.run, Route(self._channels[lane], self._routes, lane, share, packed))
