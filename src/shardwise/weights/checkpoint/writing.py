"""Write safetensors files: one rank's pieces for a checkpoint, and whole tensors for an export."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import torch
import xxhash

from shardwise.weights import device, disk
from shardwise.weights.adapters.describe import cut
from shardwise.weights.checkpoint import safetensors
from shardwise.weights.checkpoint.manifest import FileRecord
from shardwise.weights.checkpoint.reading import share_out
from shardwise.weights.layout import Box, Piece
from shardwise.weights.transport.host import host_array
from shardwise.weights.transport.lanes import Lanes
from shardwise.weights.transport.packing import Packed

PIECES_KEY = "shardwise.pieces"
_SEGMENT_BYTES = 16 << 20
_MOST_SCRATCH_BYTES = 128 << 20


@dataclass
class _Segment:
    start: int
    length: int = 0
    views: list[torch.Tensor] = field(default_factory=list)
    digest: str = ""


def lay_out(pieces: Sequence[Piece], views: Sequence[torch.Tensor]) -> tuple[bytes, list[torch.Tensor]]:
    """The header of a rank's file, and the views in the order in which they follow it."""
    order = sorted(range(len(pieces)), key=lambda at: -pieces[at].itemsize)  # so that every tensor is aligned
    pieces = [pieces[at] for at in order]
    uses = Counter(piece.name for piece in pieces)
    keys = [piece.name if uses[piece.name] == 1 else f"{piece.name}{piece.box}" for piece in pieces]
    boxes = msgspec.json.encode(dict(zip(keys, pieces, strict=True))).decode()
    return safetensors.encode_header(pieces, keys, {PIECES_KEY: boxes}), [views[at] for at in order]


def write_file(path: Path, pieces: Sequence[Piece], views: Sequence[torch.Tensor], lanes: Lanes) -> FileRecord:
    """Hashes each part while it is still in cache, and returns once the file is on the disk."""
    header, views = lay_out(pieces, views)
    segments = [_Segment(len(header))]
    for view in views:
        for box in Box.whole(view.shape).split(lanes.batch_bytes // view.itemsize) if view.numel() else ():
            if segments[-1].length >= _SEGMENT_BYTES:
                segments.append(_Segment(segments[-1].start + segments[-1].length))
            segments[-1].views.append(cut(view, box))
            segments[-1].length += box.numel * view.itemsize

    def write_segment(segment: _Segment, buffer: Callable[[], torch.Tensor]) -> None:
        digest, offset = xxhash.xxh3_64(), segment.start
        for view in segment.views:
            packed = Packed([view], view.dtype, buffer)
            packed.gather()
            digest.update(packed.bytes.data)
            write_at(file.fileno(), packed.bytes, offset)
            disk.release(view)
            offset += view.nbytes
        segment.digest = digest.hexdigest()
        # Starts the write-back now, so that the disk works while we copy and the fsync finds little left.
        os.posix_fadvise(file.fileno(), segment.start, segment.length, os.POSIX_FADV_DONTNEED)

    with path.open("xb", buffering=0) as file:
        write_at(file.fileno(), header, 0)
        share_out(lanes, segments, write_segment)
        os.fsync(file.fileno())
    written = [(segment.length, segment.digest) for segment in segments if segment.length]
    return FileRecord(path.name, [(len(header), xxhash.xxh3_64_hexdigest(header)), *written])


def write_whole_tensors(
    path: Path,
    pieces: Sequence[Piece],
    metadata: dict[str, str],
    fill: Callable[[str, Box, torch.Tensor], None],
    budget: int,
) -> None:
    """`fill` is given a tensor's name, the box of a run of its elements, and the memory to put them in."""
    pieces = sorted(pieces, key=lambda piece: -piece.itemsize)  # so that every tensor is aligned
    header = safetensors.encode_header(pieces, [piece.name for piece in pieces], metadata)
    scratch = device.byte_buffer(max(1, min(budget, _MOST_SCRATCH_BYTES) // 8) * 8)
    with path.open("xb", buffering=0) as file:
        write_at(file.fileno(), header, 0)
        offset = len(header)
        for piece in pieces:
            for box in piece.box.split(len(scratch) // piece.itemsize) if piece.nbytes else ():
                used = scratch[: box.numel * piece.itemsize]
                fill(piece.name, box, used.view(device.dtype_named(piece.dtype)).view(box.size))
                write_at(file.fileno(), host_array(used), offset)
                offset += len(used)


def write_at(descriptor: int, data: Any, offset: int) -> None:
    rest = memoryview(data)
    while rest.nbytes:
        count = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[count:], offset + count
