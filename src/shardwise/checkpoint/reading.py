"""Carry out a plan whose holders are files. Only the bytes of the wanted boxes are read."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from shardwise import device, disk
from shardwise.adapters.describe import Description
from shardwise.checkpoint.stored import StoredFile
from shardwise.errors import CheckpointError
from shardwise.layout import Box, Copy
from shardwise.transport.lanes import Lanes
from shardwise.transport.packing import Packed, Read
from shardwise.transport.regions import Placement

_Job = TypeVar("_Job")


@contextmanager
def lanes_for(budget: int, tensors: Iterable[torch.Tensor] = ()) -> Iterator[Lanes]:
    devices = device.accelerators(tensors)
    device.synchronize(devices)
    lanes = Lanes(budget, pinned=bool(devices))
    try:
        yield lanes
    finally:
        lanes.close()


def share_out(lanes: Lanes, jobs: Sequence[_Job], work: Callable[[_Job, Callable[[], torch.Tensor]], None]) -> None:
    """Each lane takes the next job, in order, and gives `work` its buffer. The first failure stops all."""
    queue, stopped = iter(jobs), threading.Event()

    def drain(lane: int) -> int:
        for job in queue:
            if stopped.is_set():
                break
            work(job, lanes.buffers.lazy(lane))
        return 0

    lanes.run([(lane, partial(drain, lane)) for lane in range(min(lanes.count, len(jobs)))], stopped.set)


@contextmanager
def opened(path: Path) -> Iterator[Callable[[Any, int], None]]:
    """A function that fills a buffer from an offset of the file."""

    def read_at(buffer: Any, offset: int) -> None:
        rest = memoryview(buffer)
        while rest.nbytes:
            count = os.preadv(file.fileno(), [rest], offset)
            if not count:
                raise CheckpointError(f"{path} is truncated: it ends at byte {offset}")
            rest, offset = rest[count:], offset + count

    try:
        with path.open("rb", buffering=0) as file:
            yield read_at
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None


def read_copies(files: Sequence[StoredFile], copies: Iterable[Copy], target: Description, lanes: Lanes) -> None:
    by_file: dict[int, list[Read]] = defaultdict(list)
    for copy in sorted(copies, key=lambda copy: files[copy.holder].stored[copy.source].start):
        piece = files[copy.holder].stored[copy.source].piece
        view = target.view(copy.target, copy.box)
        read = Read(copy.source, copy.box.within(piece.box), device.dtype_named(piece.dtype), view)
        by_file[copy.holder].extend(read.split(lanes.batch_bytes // piece.itemsize))
    for holder, reads in by_file.items():
        with opened(files[holder].path) as read_at:
            share_out(lanes, reads, partial(_read, files[holder], read_at))


def _read(
    file: StoredFile, read_at: Callable[[Any, int], None], read: Read, buffer: Callable[[], torch.Tensor]
) -> None:
    _, start, strides = file.stored[read.piece]
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])  # the file's order, if it is transposed
    corner, size, strides = (tuple(each[dim] for dim in order) for each in (*read.box, strides))
    read = read._replace(box=Box(corner, size), target=read.target.permute(order))
    offsets, length = Placement(0, 0, strides).byte_runs(read)
    packed = Packed([read.target], read.dtype, buffer)
    landing = packed.bytes.data
    for index, offset in enumerate(offsets.tolist()):
        read_at(landing[index * length : (index + 1) * length], start + offset)
    packed.scatter()
    disk.release(read.target)
