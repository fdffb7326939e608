"""One host: the reader maps the holder's memory, and copies and casts in one pass with no buffer."""

from functools import cache

import torch

from shardwise import device
from shardwise.errors import InputError
from shardwise.transport import connect
from shardwise.transport.arena import map_read_only
from shardwise.transport.copying import CopyList
from shardwise.transport.packing import Read
from shardwise.transport.protocol import Holder, Reader, Snapshot, Source, Task
from shardwise.transport.regions import Placement, locate
from shardwise.wire import Channel, Message


class Map(Message, frozen=True):
    pass


class Mapping(Message, frozen=True):
    """Followed by a file descriptor for each arena."""

    arenas: int
    allocations: list[device.SharedAllocation]
    slots: list[list[Placement]]


def serve_map(source: Source, channel: Channel) -> None:
    regions, slots = locate(source)
    arenas = source.arenas or []
    channel.send(Mapping(len(arenas), [device.share(storage) for storage in regions[len(arenas) :]], slots))
    for arena in arenas:
        channel.send_descriptor(arena.descriptor)


def can_map(holder: Holder) -> bool:
    return holder.endpoint.local and all(name in device.shareable() for name in holder.endpoint.devices)


class SharedMemoryLink:
    def __init__(self, holder: Holder, reader: Reader) -> None:
        if not can_map(holder):
            raise InputError(f'transport="shm": {holder.name} is on another host, or on a device that is hidden here')
        self._budget = reader.lanes.budget
        channel = connect.dial(holder.endpoint.token, reader.secret, holder.name, reader.patience)
        try:
            mapping = channel.call(Map(), Mapping, reader.patience)
            arenas = [map_read_only(channel.receive_descriptor()) for _ in range(mapping.arenas)]
        finally:
            channel.close()
        self._pins = [device.Pin(arena, reader.devices, read_only=True) for arena in arenas]
        self._regions = [*arenas, *map(device.open_shared, mapping.allocations)]
        self._slots = mapping.slots
        self.name = "cuda-ipc" if mapping.allocations else "shm"

    def prepare(self, reads: list[Read]) -> list[Task]:
        @cache
        def typed(region: int, dtype: torch.dtype) -> torch.Tensor:
            memory = self._regions[region]
            return memory[: len(memory) // dtype.itemsize * dtype.itemsize].view(dtype)

        def view(read: Read, at: Placement) -> torch.Tensor:
            return typed(at.region, read.dtype).as_strided(read.box.size, at.strides, at.start_of(read))

        # Between devices torch may stage a copy twice, to cast it and to make it contiguous.
        most = self._budget // 2
        parts = [
            part
            for read in reads
            for part in read.split(max(1, most // max(read.dtype.itemsize, read.target.itemsize)))
        ]
        copies = [
            CopyList(((part.target, view(part, slot[part.piece])) for part in parts), most) for slot in self._slots
        ]
        nbytes = sum(read.nbytes for read in reads)

        def run(snapshot: Snapshot) -> int:
            copies[snapshot.slot].run()
            return nbytes

        return [Task(None, run)]

    def interrupt(self) -> None:
        """A copy in memory cannot stall."""

    def close(self) -> None:
        self._regions.clear()
        self._pins.clear()
