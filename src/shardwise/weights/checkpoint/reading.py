"""Carry out a plan whose holders are files. Only the bytes of the wanted boxes are read."""

import mmap
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from shardwise.errors import CheckpointError, DamagedCheckpointError
from shardwise.weights import device, disk
from shardwise.weights.adapters.describe import Description
from shardwise.weights.checkpoint import dequantising, ranges
from shardwise.weights.checkpoint.places import CONNECTIONS, Place, Url
from shardwise.weights.checkpoint.stored import StoredFile, StoredPiece
from shardwise.weights.layout import Box, Copy, Directory, Piece, plan
from shardwise.weights.transport.lanes import Lanes
from shardwise.weights.transport.packing import Packed, Read

_MOST_TILE_BYTES = 6 << 20  # of temporaries, for dequantising

_Job = TypeVar("_Job")


@contextmanager
def lanes_for(budget: int, tensors: Iterable[torch.Tensor] = (), source: Place | None = None) -> Iterator[Lanes]:
    """Threads and buffers for moving the tensors. There are more for a `source` in a store, as they mostly wait."""
    devices = device.accelerators(tensors)
    device.synchronize(devices)
    lanes = Lanes(budget, devices, CONNECTIONS if isinstance(source, Url) else None)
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


class OpenFile:
    def __init__(self, path: Path, descriptor: int) -> None:
        self._path, self._descriptor = path, descriptor

    def read_into(self, buffer: Any, offset: int) -> None:
        rest = memoryview(buffer)
        while rest.nbytes:
            count = os.preadv(self._descriptor, [rest], offset)
            if not count:
                raise DamagedCheckpointError(f"{self._path} is truncated: it ends at byte {offset}")
            rest, offset = rest[count:], offset + count

    def window(self, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Elements of the file, mapped for as long as the tensor lives."""
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        try:
            mapping = mmap.mmap(
                self._descriptor, skipped + count * dtype.itemsize, access=mmap.ACCESS_COPY, offset=offset - skipped
            )
        except ValueError:
            raise DamagedCheckpointError(f"{self._path} is truncated") from None
        return torch.frombuffer(mapping, dtype=dtype, count=count, offset=skipped)


@contextmanager
def opened(path: Path) -> Iterator[OpenFile]:
    try:
        with path.open("rb", buffering=0) as file:
            yield OpenFile(path, file.fileno())
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None


def read_copies(files: Sequence[StoredFile], copies: Iterable[Copy], target: Description, lanes: Lanes) -> None:
    by_file: dict[int, list[Read]] = defaultdict(list)
    tiles: list[dequantising.QuantisedTile] = []
    # A lane also has its buffer and a window on the file, and the allocator keeps some of what a tile has freed.
    tile_elements = max(1, min(_MOST_TILE_BYTES, lanes.budget // (4 * lanes.count)) // dequantising.BYTES_AN_ELEMENT)
    for copy in sorted(copies, key=lambda copy: files[copy.holder].stored[copy.source].start):
        holder = files[copy.holder]
        piece, _, strides = source = holder.stored[copy.source]
        box, view = copy.box.within(piece.box), target.view(copy.target, copy.box)
        if holder.is_quantised(source):
            tiles += dequantising.tiles_of(holder, source, box, view, tile_elements)
        else:
            read = Read(copy.source, box, device.dtype_named(piece.dtype), view)
            by_file[copy.holder] += _cut_to_span(read, strides, lanes.batch_bytes // piece.itemsize)
    in_store = []
    for number, reads in by_file.items():
        path, stored = files[number].path, files[number].stored
        if isinstance(path, Url):
            in_store += ranges.ranges_of_reads(files[number], reads, lanes.batch_bytes)
        else:
            with opened(path) as file:
                share_out(lanes, reads, partial(_read, stored, file))
    share_out(lanes, in_store, ranges.fetch)
    share_out(lanes, tiles, lambda tile, buffer: dequantising.fill(tile, partial(_read_box, lanes.batch_bytes, buffer)))


class FileSource:
    """Files to read boxes from, one after another."""

    def __init__(self, files: Sequence[StoredFile], lanes: Lanes) -> None:
        self._files, self._lanes = files, lanes
        self._directory = Directory.of(file.pieces for file in files)

    def fill(self, target: Description) -> None:
        read_copies(self._files, plan(self._directory, target.pieces), target, self._lanes)

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> torch.Tensor:
        """A box of a floating-point tensor, as a new fp32 tensor on the host."""
        values = torch.empty(box.size, dtype=torch.float32, device=device.HOST)
        self.fill(Description([Piece((name,), shape, box, "float32")], [values]))
        return values


def _read_box(batch_bytes: int, buffer: Callable[[], torch.Tensor], file: StoredFile, box: Box) -> torch.Tensor:
    """A box of the file's one piece, as it is stored, read on this thread."""
    ((piece, _, strides),) = file.stored
    values = torch.empty(box.size, dtype=device.dtype_named(piece.dtype), device=device.HOST)
    reads = _cut_to_span(Read(0, box, values.dtype, values), strides, batch_bytes // piece.itemsize)
    if isinstance(file.path, Url):
        for wanted in ranges.ranges_of_reads(file, reads, batch_bytes):
            ranges.fetch(wanted, buffer)
    else:
        with opened(file.path) as open_file:
            for read in reads:
                _read(file.stored, open_file, read, buffer)
    return values


def _cut_to_span(read: Read, strides: Sequence[int], most: int) -> list[Read]:
    if (span := read.box.span(strides)) <= most:
        return [read]
    dim = max((dim for dim, size in enumerate(read.box.size) if size > 1), key=strides.__getitem__)
    start, size = read.box.offset[dim], read.box.size[dim]
    step = max(1, size + (most - span) // strides[dim])
    boxes = (read.box.with_range(dim, start + at, start + min(at + step, size)) for at in range(0, size, step))
    return [part for box in boxes for part in _cut_to_span(read.part(box), strides, most)]


def _read(stored: list[StoredPiece], file: OpenFile, read: Read, buffer: Callable[[], torch.Tensor]) -> None:
    _, start, strides = stored[read.piece]
    start += read.box.start(strides) * read.dtype.itemsize
    span = read.box.span(strides)
    if span == read.box.numel and list(strides) == sorted(strides, reverse=True):
        packed = Packed([read.target], read.dtype, buffer)
        file.read_into(packed.bytes, start)
        packed.scatter()
    else:  # a call for each row would be slow, and one call would read the gaps too
        with torch.inference_mode():
            read.target.copy_(file.window(start, span, read.dtype).as_strided(read.box.size, strides))
    disk.release(read.target)
