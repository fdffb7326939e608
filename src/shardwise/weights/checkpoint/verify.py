"""Check a checkpoint's files against its manifest, before anything is read into a model."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
import xxhash

from shardwise.errors import DamagedCheckpointError
from shardwise.weights.checkpoint import safetensors
from shardwise.weights.checkpoint.manifest import FileRecord, Manifest, unreadable
from shardwise.weights.checkpoint.reading import lanes_for, opened, share_out
from shardwise.weights.checkpoint.stored import StoredFile
from shardwise.weights.checkpoint.writing import PIECES_KEY
from shardwise.weights.layout import Copy, Piece
from shardwise.weights.transport.host import host_array
from shardwise.weights.transport.lanes import Lanes

_HEADER_BUDGET = 1 << 18


class Segment(NamedTuple):
    path: Path
    start: int
    length: int
    digest: str


def open_files(folder: Path, manifest: Manifest) -> list[StoredFile]:
    """The files' pieces, once every file has its length and an intact header."""
    for record in manifest.files:
        path = folder / record.name
        try:
            size = path.stat().st_size
        except OSError as error:
            raise unreadable(path, error) from None
        if size != record.nbytes:
            damage = "truncated" if size < record.nbytes else "too long"
            raise DamagedCheckpointError(f"{path} is {damage}: it has {size} bytes, not {record.nbytes}")
    with lanes_for(_HEADER_BUDGET) as lanes:
        check_segments([_segments(folder, record)[0] for record in manifest.files], lanes)
    files = []
    for record in manifest.files:
        stored, metadata = safetensors.read_header(folder / record.name)
        pieces = msgspec.json.decode(metadata[PIECES_KEY], type=dict[str, Piece])
        files.append(
            StoredFile(folder / record.name, [each._replace(piece=pieces[each.piece.name]) for each in stored])
        )
    return files


def share_of_segments(folder: Path, manifest: Manifest, rank: int, ranks: int) -> list[Segment]:
    """An equal part of all the bytes. On the layout that saved them, it is about the rank's own file."""
    segments = [segment for record in manifest.files for segment in _segments(folder, record)]
    *starts, total = accumulate((segment.length for segment in segments), initial=0)
    return [segment for segment, start in zip(segments, starts, strict=True) if start * ranks // total == rank]


def segments_read_by(copies: Iterable[Copy], files: Sequence[StoredFile], manifest: Manifest) -> list[Segment]:
    needed = []
    sources = {(copy.holder, copy.source) for copy in copies}
    for holder, (file, record) in enumerate(zip(files, manifest.files, strict=True)):
        spans = [(s.start, s.start + s.piece.nbytes) for at, s in enumerate(file.stored) if (holder, at) in sources]
        needed += [
            segment
            for segment in _segments(file.path.parent, record)
            if any(start < segment.start + segment.length and segment.start < stop for start, stop in spans)
        ]
    return needed


def check_segments(segments: Sequence[Segment], lanes: Lanes) -> None:
    share_out(lanes, segments, _check)


def _segments(folder: Path, record: FileRecord) -> list[Segment]:
    starts = accumulate((length for length, _ in record.segments), initial=0)
    return [Segment(folder / record.name, start, *each) for each, start in zip(record.segments, starts, strict=False)]


def _check(segment: Segment, buffer: Callable[[], torch.Tensor]) -> None:
    room, digest, stop = host_array(buffer()).data, xxhash.xxh3_64(), segment.start + segment.length
    with opened(segment.path) as file:
        for offset in range(segment.start, stop, len(room)):
            file.read_into(part := room[: stop - offset], offset)
            digest.update(part)
    if digest.hexdigest() != segment.digest:
        raise DamagedCheckpointError(f"{segment.path} is damaged: bytes {segment.start} to {stop} fail their checksum")
