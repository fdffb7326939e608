"""Read boxes from files in a store, in few requests, and check each byte that has a checksum as it arrives.

Reads that lie close together form a window, which fits a lane's buffer. Windows that lie close together form a
range, which one lane streams from end to end. So the requests grow with the bytes, and not with the tensors.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import torch
import xxhash

from shardwise.errors import (
    CheckpointError,
    DamagedCheckpointError,
    MissingObjectError,
    StoreError,
    TruncatedObjectError,
)
from shardwise.weights import disk
from shardwise.weights.checkpoint.places import Url
from shardwise.weights.checkpoint.stored import Segment, StoredFile
from shardwise.weights.transport.copying import CopyList
from shardwise.weights.transport.host import host_array
from shardwise.weights.transport.packing import Read

_RANGE_BYTES = 16 << 20
_LONGEST_GAP = 512 << 10  # that is cheaper to download and drop than to start another request
_LEAST_SEGMENTS = 8  # of a full range. Two ranges may both need the segment in which they meet


class _Placed(NamedTuple):
    read: Read
    start: int
    stop: int
    strides: tuple[int, ...]


@dataclass
class _Window:
    start: int
    stop: int
    reads: list[_Placed] = field(default_factory=list)


@dataclass
class Range:
    """Consecutive bytes of one object, and what to do with them."""

    url: Url
    start: int
    stop: int
    segments: Sequence[Segment] = ()  # which cover it exactly, if the file has checksums
    windows: list[_Window] = field(default_factory=list)

    def chunks(self) -> Iterator[bytes]:
        """Its bytes. A wrong checksum is raised when its segment ends, so read them all before trusting any."""
        chunks = self.url.store.stream(self.url.key, self.start, self.stop)
        try:
            yield from _checked(chunks, self.segments) if self.segments else chunks
        except (MissingObjectError, TruncatedObjectError) as error:
            raise DamagedCheckpointError(str(error)) from None
        except StoreError as error:
            raise CheckpointError(str(error)) from None


def ranges_of_reads(file: StoredFile, reads: Iterable[Read], window_bytes: int) -> list[Range]:
    """No read may span more than `window_bytes` of the file."""
    assert isinstance(file.path, Url)
    longest = _longest_range(file.segments)
    ranges: list[Range] = []
    for window in _windows(file, reads, window_bytes):
        touched = file.segments_between(window.start, window.stop)
        start, stop = (touched[0].start, touched[-1].stop) if touched else (window.start, window.stop)
        last = ranges[-1] if ranges else None
        follows = last and last.windows[-1].stop <= window.start and start <= last.stop + _LONGEST_GAP
        if last and follows and stop - last.start <= longest:
            last.stop = stop
            last.windows.append(window)
        else:
            ranges.append(Range(file.path, start, stop, windows=[window]))
    for each in ranges:
        each.segments = file.segments_between(each.start, each.stop)
    return ranges


def ranges_of_segments(segments: Iterable[Segment]) -> list[Range]:
    runs: list[list[Segment]] = []
    for segment in segments:
        follows = runs and (runs[-1][-1].path, runs[-1][-1].stop) == (segment.path, segment.start)
        if follows and segment.stop - runs[-1][0].start <= _RANGE_BYTES:
            runs[-1].append(segment)
        else:
            runs.append([segment])
    return [Range(run[0].path, run[0].start, run[-1].stop, run) for run in runs]  # type: ignore[arg-type]


def fetch(wanted: Range, buffer: Callable[[], torch.Tensor]) -> None:
    """Check a range, and fill the targets of its reads."""
    try:
        _fetch_once(wanted, buffer)
    except DamagedCheckpointError:  # bytes may also go wrong on their way, and that is no reason to give them up
        _fetch_once(wanted, buffer)


def _fetch_once(wanted: Range, buffer: Callable[[], torch.Tensor]) -> None:
    stream = _Stream(wanted.chunks(), wanted.start)
    for window in wanted.windows:
        stream.advance(window.start)
        if _is_its_targets_bytes(window):
            stream.advance(window.stop, host_array(window.reads[0].read.target.view(-1)).data.cast("B"))
        else:
            room = buffer()
            stream.advance(window.stop, host_array(room).data)
            pairs = [(each.read.target, _view(each, room, window.start)) for each in window.reads]
            CopyList(pairs).run_and_wait()
        for each in window.reads:
            disk.release(each.read.target)
    stream.advance(wanted.stop)


class _Stream:
    """Chunks of any lengths, read as a file that only goes forward."""

    def __init__(self, chunks: Iterator[bytes], position: int) -> None:
        self._chunks, self._position, self._rest = chunks, position, memoryview(b"")

    def advance(self, to: int, into: memoryview | None = None) -> None:
        """Go on to a position, and copy the bytes on the way `into` some memory, or drop them."""
        first = self._position
        while self._position < to:
            self._rest = self._rest or memoryview(next(self._chunks))
            part = self._rest[: to - self._position]
            if into is not None:
                into[self._position - first : self._position - first + len(part)] = part
            self._position += len(part)
            self._rest = self._rest[len(part) :]


def _checked(chunks: Iterator[bytes], segments: Sequence[Segment]) -> Iterator[bytes]:
    """The chunks, each once the segments that end in it have their checksums."""
    waiting, digest, position = deque(segments), xxhash.xxh3_64(), segments[0].start
    for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            part = rest[: waiting[0].stop - position]
            digest.update(part)
            rest, position = rest[len(part) :], position + len(part)
            if position == waiting[0].stop:
                waiting.popleft().check(digest.hexdigest())
                digest.reset()
        yield chunk


def _windows(file: StoredFile, reads: Iterable[Read], most_bytes: int) -> list[_Window]:
    placed = []
    for read in reads:
        _, start, strides = file.stored[read.piece]
        start += read.box.start(strides) * read.dtype.itemsize
        placed.append(_Placed(read, start, start + read.box.span(strides) * read.dtype.itemsize, strides))
    windows: list[_Window] = []
    for each in sorted(placed, key=attrgetter("start")):
        last = windows[-1] if windows else None
        fits = last and each.start <= last.stop + _LONGEST_GAP and each.stop - last.start <= most_bytes
        if last and fits and (each.start - last.start) % each.read.dtype.itemsize == 0:
            last.stop = max(last.stop, each.stop)
            last.reads.append(each)
        else:
            windows.append(_Window(each.start, each.stop, [each]))
    return windows


def _longest_range(segments: Sequence[Segment]) -> int:
    return max(_RANGE_BYTES, _LEAST_SEGMENTS * max((each.length for each in segments[1:]), default=0))


def _is_its_targets_bytes(window: _Window) -> bool:
    read, _, _, strides = window.reads[0]
    in_order = window.stop - window.start == read.nbytes and list(strides) == sorted(strides, reverse=True)
    as_stored = read.target.is_cpu and read.target.dtype == read.dtype and read.target.is_contiguous()
    return len(window.reads) == 1 and in_order and as_stored


def _view(placed: _Placed, buffer: torch.Tensor, buffer_start: int) -> torch.Tensor:
    elements = buffer[placed.start - buffer_start : placed.stop - buffer_start].view(placed.read.dtype)
    return elements.as_strided(placed.read.box.size, placed.strides)
