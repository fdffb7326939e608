"""One host: the reader maps the holder's memory, and copies and casts in one pass with no buffer."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache

import torch

from shardwise.base.wire import Channel, Message
from shardwise.errors import InputError
from shardwise.weights import device
from shardwise.weights.transport import connect
from shardwise.weights.transport.arena import Arena, map_read_only
from shardwise.weights.transport.copying import CopyList
from shardwise.weights.transport.packing import Packed, Read, batches, scattering
from shardwise.weights.transport.protocol import Holder, Reader, Snapshot, Source, Task
from shardwise.weights.transport.regions import Location, locate

log = logging.getLogger(__name__)


class Map(Message, frozen=True, tag="Map"):
    pass


class Mapping(Message, frozen=True, tag="Mapping"):
    """Followed by a file descriptor for each arena."""

    arenas: int
    allocations: list[device.SharedAllocation]
    slots: list[list[Location]]


def serve_map(source: Source, channel: Channel, connected: ExitStack) -> None:
    """Device memory stays shared until `connected` ends."""
    regions, slots = locate(source)
    arenas = source.arenas or []
    allocations = [connected.enter_context(device.shared(storage)) for storage in regions[len(arenas) :]]
    channel.send(Mapping(len(arenas), allocations, slots))
    for arena in arenas:
        channel.send_descriptor(arena.descriptor)


def can_map(holder: Holder) -> bool:
    return holder.endpoint.local and all(name in device.shareable() for name in holder.endpoint.devices)


class MappedMemory:
    """A holder's memory in this process, for a reader whose tensors are on the host or on `devices`."""

    def __init__(self, holder: Holder, secret: bytes, patience: float, devices: set[torch.device]) -> None:
        self._regions: list[torch.Tensor] = []
        self._channel = connect.dial(holder.endpoint.token, secret, holder.name, patience)
        try:
            mapping = self._channel.call(Map(), Mapping, patience)
            self.arenas = [map_read_only(self._channel.receive_descriptor()) for _ in range(mapping.arenas)]
            self._regions += [arena.bytes() for arena in self.arenas]
            self._regions += [device.open_shared(allocation, devices) for allocation in mapping.allocations]
        except BaseException:
            self.close()
            raise
        self.slots, self.on_device = mapping.slots, bool(mapping.allocations)
        if not self.on_device:  # the holder keeps its device's memory for us while we stay connected
            self._channel.close()

    def views(self, reads: list[Read], slot: list[Location]) -> list[torch.Tensor]:
        """The holder's memory for each read."""

        @cache
        def typed(region: int, dtype: torch.dtype) -> torch.Tensor:
            memory = self._regions[region]
            return memory[: len(memory) // dtype.itemsize * dtype.itemsize].view(dtype)

        places = [slot[read.piece] for read in reads]
        return [
            typed(at.region, read.dtype).as_strided(read.box.size, at.strides, at.start_of(read))
            for read, at in zip(reads, places, strict=True)
        ]

    def close(self) -> None:
        self._regions, self.arenas = [], []
        self._channel.close()


class SharedMemoryLink:
    def __init__(self, holder: Holder, reader: Reader) -> None:
        if not can_map(holder):
            raise InputError(f'transport="shm": {holder.name} is on another host, or on a device that is hidden here')
        self._lanes = reader.lanes
        self._mapped = MappedMemory(holder, reader.secret, reader.patience, reader.devices)
        self._slots = self._mapped.slots
        self._unpinned = {at for at, arena in enumerate(self._mapped.arenas) if not _pin(arena, reader.devices)}
        self.name = "cuda-ipc" if self._mapped.on_device else "shm"

    def prepare(self, reads: list[Read]) -> list[Task]:
        direct, buffered = [], []
        for read in reads:
            if not read.target.is_cpu and self._slots[0][read.piece].region in self._unpinned:
                buffered.append(read)
            else:
                direct.append(read)
        tasks = [Task(None, self._in_one_pass(direct))]
        if buffered:
            tasks.append(Task(0, self._through_buffers(buffered)))  # on the lane whose buffers it uses
        return tasks

    def interrupt(self) -> None:
        """A copy in memory cannot stall."""

    def close(self) -> None:
        self._mapped.close()

    def _in_one_pass(self, reads: list[Read]) -> Callable[[Snapshot], int]:
        most = self._lanes.budget // 4  # torch may make two temporaries, and the lanes' buffers need room too
        copies = [
            CopyList(zip([read.target for read in reads], self._mapped.views(reads, slot), strict=True), most)
            for slot in self._slots
        ]
        nbytes = sum(read.nbytes for read in reads)

        def run(snapshot: Snapshot) -> int:
            # The holder's device may be all that is involved, and the reader waits only for its own.
            copies[snapshot.slot].run_and_wait()
            return nbytes

        return run

    def _through_buffers(self, reads: list[Read]) -> Callable[[Snapshot], int]:
        """For an accelerator, from memory that could not be pinned."""
        buffers = self._lanes.buffers
        groups = list(batches(reads, buffers.nbytes, lambda read: read.dtype))
        packed = [
            buffers.pack([read.target for read in group], group[0].dtype, 0, at % buffers.turns)
            for at, group in enumerate(groups)
        ]

        def filling(batch: Packed, group: list[Read], slot: list[Location]) -> CopyList:
            parts = batch.flat.split([read.box.numel for read in group])
            views = self._mapped.views(group, slot)
            return CopyList((part.view(view.shape), view) for part, view in zip(parts, views, strict=True))

        fills = [[filling(*pair, slot) for pair in zip(packed, groups, strict=True)] for slot in self._slots]
        nbytes = sum(read.nbytes for read in reads)

        def run(snapshot: Snapshot) -> int:
            for _, fill in zip(scattering(packed, buffers.turns), fills[snapshot.slot], strict=True):
                fill.run()
            return nbytes

        return run


def _pin(arena: Arena, devices: set[torch.device]) -> bool:
    """Whether accelerators can now copy straight from it. Not every one can pin memory that is read-only."""
    if not devices:
        return False
    if refusal := arena.pin(arena.address, next(iter(devices)), read_only=True):
        log.info("the publisher's memory cannot be pinned, so weights pass through pinned buffers: %s", refusal)
    return arena.pinned
