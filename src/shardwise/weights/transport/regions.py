"""Where pieces lie in a holder's memory, for the transports in which the reader fetches them by itself."""

from typing import NamedTuple

import numpy as np
import torch

from shardwise.errors import SyncError
from shardwise.weights.transport.host import Array
from shardwise.weights.transport.packing import Read
from shardwise.weights.transport.protocol import Index, Source


class Location(NamedTuple):
    region: Index
    offset: Index  # in elements, like the strides
    strides: tuple[Index, ...]

    def start_of(self, read: Read) -> int:
        return self.offset + read.box.start(self.strides)

    def count_runs(self, read: Read) -> tuple[int, int]:
        """How many contiguous runs the read has here, and the bytes of each."""
        _, length = self._split_dimensions(read)
        return read.box.numel // length, length * read.dtype.itemsize

    def byte_runs(self, read: Read) -> tuple[Array, int]:
        """Where each contiguous run of the read starts in its region, in row-major order, and their length."""
        outer, length = self._split_dimensions(read)
        starts = np.array([self.start_of(read)])
        for size, stride in outer:
            starts = np.add.outer(starts, np.arange(size) * stride).ravel()
        return starts * read.dtype.itemsize, length * read.dtype.itemsize

    def _split_dimensions(self, read: Read) -> tuple[list[tuple[int, int]], int]:
        """The size and stride of each dimension that steps from run to run, and the elements of one run."""
        outer, length = list(zip(read.box.size, self.strides, strict=True)), 1
        while outer and (outer[-1][0] == 1 or outer[-1][1] == length):
            length *= outer.pop()[0]
        return outer, length


def locate(source: Source) -> tuple[list[torch.UntypedStorage], list[list[Location]]]:
    """The regions, which are the arenas and then each device storage, and each slot's placements in them."""
    if source.arenas is None:
        raise SyncError("this holder serves over TCP only")
    arenas = source.arenas
    regions = [arena.bytes().untyped_storage() for arena in arenas]
    numbers: dict[int, int] = {}

    def place(view: torch.Tensor) -> Location:
        if not view.numel():
            return Location(0, 0, view.stride())
        if view.is_cpu:
            region = next(at for at, arena in enumerate(arenas) if arena.contains(view.data_ptr()))
            return Location(region, (view.data_ptr() - arenas[region].address) // view.itemsize, view.stride())
        storage = view.untyped_storage()
        if storage._cdata not in numbers:
            numbers[storage._cdata] = len(regions)
            regions.append(storage)
        return Location(numbers[storage._cdata], int(view.storage_offset()), view.stride())

    return regions, [[place(view) for view in slot] for slot in source.slots]
