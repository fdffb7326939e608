"""Check a checkpoint's files against its manifest, before anything is read into a model."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from pathlib import Path

import msgspec
import torch
import xxhash

from shardwise.errors import DamagedCheckpointError
from shardwise.weights.checkpoint import ranges, safetensors
from shardwise.weights.checkpoint.manifest import FileRecord, Manifest, unreadable
from shardwise.weights.checkpoint.places import Place, Url, for_each_file, read_range, size_of
from shardwise.weights.checkpoint.reading import opened, share_out
from shardwise.weights.checkpoint.stored import Segment, StoredFile
from shardwise.weights.checkpoint.writing import PIECES_KEY
from shardwise.weights.layout import Copy, Piece
from shardwise.weights.transport.host import host_array
from shardwise.weights.transport.lanes import Lanes


def open_files(folder: Place, manifest: Manifest) -> list[StoredFile]:
    """The files' pieces and segments, once every file has its length and an intact header."""
    records = {folder / record.name: record for record in manifest.files}
    return for_each_file(lambda path: _open_file(path, records[path]), list(records))


def _open_file(path: Place, record: FileRecord) -> StoredFile:
    starts = accumulate((length for length, _ in record.segments), initial=0)
    segments = [Segment(path, start, *each) for each, start in zip(record.segments, starts, strict=False)]
    try:
        if (size := size_of(path)) != record.nbytes:
            damage = "truncated" if size < record.nbytes else "too long"
            raise DamagedCheckpointError(f"{path} is {damage}: it has {size} bytes, not {record.nbytes}")
        header = read_range(path, 0, segments[0].length)
        if xxhash.xxh3_64_hexdigest(header) != segments[0].digest:  # it may have gone wrong on its way
            header = read_range(path, 0, segments[0].length)
    except OSError as error:
        raise unreadable(path, error) from None
    segments[0].check(xxhash.xxh3_64_hexdigest(header))
    stored, metadata = safetensors.decode_header(path, header, size)
    pieces = msgspec.json.decode(metadata[PIECES_KEY], type=dict[str, Piece])
    return StoredFile(path, [each._replace(piece=pieces[each.piece.name]) for each in stored], segments)


def share_of_segments(files: Sequence[StoredFile], rank: int, ranks: int) -> list[Segment]:
    """An equal part of all the bytes. On the layout that saved them, it is about the rank's own file."""
    segments = [segment for file in files for segment in file.segments]
    *starts, total = accumulate((segment.length for segment in segments), initial=0)
    return [segment for segment, start in zip(segments, starts, strict=True) if start * ranks // total == rank]


def segments_read_by(copies: Iterable[Copy], files: Sequence[StoredFile]) -> list[Segment]:
    """Those that hold any of the bytes from the first to the last element of a copied box."""
    needed: set[tuple[int, Segment]] = set()
    for copy in copies:
        piece, start, strides = files[copy.holder].stored[copy.source]
        start += copy.box.within(piece.box).start(strides) * piece.itemsize
        touched = files[copy.holder].segments_between(start, start + copy.box.span(strides) * piece.itemsize)
        needed.update((copy.holder, segment) for segment in touched)
    return [segment for _, segment in sorted(needed)]


def check_segments(segments: Sequence[Segment], lanes: Lanes) -> None:
    if segments and isinstance(segments[0].path, Url):
        share_out(lanes, ranges.ranges_of_segments(segments), ranges.fetch)
    else:
        share_out(lanes, segments, _check)


def _check(segment: Segment, buffer: Callable[[], torch.Tensor]) -> None:
    assert isinstance(segment.path, Path)
    room, digest = host_array(buffer()).data, xxhash.xxh3_64()
    with opened(segment.path) as file:
        for offset in range(segment.start, segment.stop, len(room)):
            file.read_into(part := room[: segment.stop - offset], offset)
            digest.update(part)
    segment.check(digest.hexdigest())
