"""Ranges of objects, read side by side and checked before anyone sees them."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import xxhash

from shardwise.base import threads
from shardwise.errors import StoreError
from shardwise.weights import device
from shardwise.weights.store import CHUNK_BYTES
from shardwise.weights.sync.bucket.folder import Folder
from shardwise.weights.sync.bucket.records import DamagedObjectError
from shardwise.weights.transport.host import Array

_MOST_LANES = 16
_THREAD_BYTES = 1 << 20  # for each further lane: its stack and heap, and the client's thread and chunks that feed it
_LEAST_RANGE_BYTES, _MOST_RANGE_BYTES = 4 << 20, 32 << 20

Result = TypeVar("Result")


class Blob(NamedTuple):
    """One tile's bytes in one object: all its elements, or its coded changes."""

    name: str
    start: int
    size: int
    changes: int
    checksum: int

    @property
    def is_whole(self) -> bool:
        return self.size > 0 and not self.changes


Use = Callable[[Blob, Array], None]
"""Is given a blob's bytes, on any thread. It may change them, and must not keep them."""


class Downloads:
    """A reader's threads, and the blobs that it has fetched ahead."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._threads = threads.Pool("download", _MOST_LANES, errors_to=threads.RESULT)
        self._stopping = threading.Event()
        self._counting = threading.Lock()
        self._lanes, self._range_bytes = 1, _MOST_RANGE_BYTES
        self.devices: set[torch.device] = set()
        self.kept: dict[Blob, Array] = {}
        self.bytes = 0  # of the blobs that have arrived

    def share_out(self, budget: int, tile_bytes: int) -> int:
        """Take as many lanes as half the budget holds, and at least one. Returns the bytes that they use."""
        chunk_bytes = min(max(budget // 8, 1), CHUNK_BYTES)
        self._range_bytes = _MOST_RANGE_BYTES if chunk_bytes == CHUNK_BYTES else chunk_bytes
        lane_bytes = chunk_bytes + 3 * tile_bytes  # a tile, and a decoded delta or a cast
        self._lanes = min(max(budget // 2 // (lane_bytes + _THREAD_BYTES), 1), _MOST_LANES)
        return self._lanes * lane_bytes + (self._lanes - 1) * _THREAD_BYTES

    def map(self, work: Callable[..., Result], calls: Sequence[tuple[Any, ...]]) -> list[Result]:
        """`work(*call)` for each call, on the lanes. Nothing runs any more once this returns or raises."""
        queue, results = deque(enumerate(calls)), {}

        def run_lane() -> None:
            with device.beside_compute(self.devices):
                while not self._stopping.is_set():
                    try:
                        number, call = queue.popleft()
                    except IndexError:
                        return
                    results[number] = work(*call)

        self._stopping.clear()
        lanes = [self._threads.submit(run_lane) for _ in range(min(self._lanes, len(calls)))]
        try:
            for lane in wait(lanes, return_when=FIRST_EXCEPTION).done:
                lane.result()
        finally:
            self._stopping.set()
            wait(lanes)
        return [results[number] for number in range(len(calls))]

    def keep(self, blobs: Iterable[Blob], room: int) -> None:
        """Fetch these ahead, from the first on, until `room` more bytes are kept."""
        chosen: set[Blob] = set()
        for blob in blobs:
            if blob not in self.kept and blob not in chosen:
                room -= blob.size
                if room < 0:
                    break
                chosen.add(blob)
        self.each(chosen, self._keep_one)

    def take(self, blob: Blob) -> Array:
        """One blob, out of those that are kept or else by a request of its own."""
        if blob in self.kept:
            return self.kept.pop(blob)
        return next(self._arriving([blob]))[1]

    def each(self, blobs: Iterable[Blob], use: Use) -> None:
        """Neighbours in an object share a request, so requests grow with bytes."""

        def use_range(neighbours: list[Blob]) -> None:
            if neighbours[0] in self.kept:
                use(neighbours[0], self.take(neighbours[0]))
                return
            with closing(self._arriving(neighbours)) as arriving:
                for blob, data in arriving:
                    use(blob, data)
                    if self._stopping.is_set():
                        return

        ordered = sorted(blobs)
        missing = [blob for blob in ordered if blob not in self.kept]
        for_each_lane = sum(blob.size for blob in missing) // self._lanes
        ranges = _ranges(missing, min(max(for_each_lane, _LEAST_RANGE_BYTES), self._range_bytes))
        ranges += [[blob] for blob in ordered if blob in self.kept]
        self.map(use_range, [(each,) for each in ranges])

    def close(self) -> None:
        self._threads.shutdown()
        self.kept.clear()

    def _keep_one(self, blob: Blob, data: Array) -> None:
        self.kept[blob] = data.copy()

    def _arriving(self, neighbours: list[Blob]) -> Generator[tuple[Blob, Array], None, None]:
        """A request that fails after some progress goes on from there. A wrong checksum gets one more try."""
        left, suspect = deque(neighbours), None
        buffer = np.empty(max(blob.size for blob in neighbours), np.uint8)
        while left:
            first = left[0]
            try:
                for data in self._filling(list(left), buffer):
                    blob = left[0]
                    if xxhash.xxh3_64_intdigest(data.data) != blob.checksum:
                        if blob == suspect:
                            raise DamagedObjectError(f"{self._folder.store.url_of(blob.name)}, from byte {blob.start},")
                        suspect = blob
                        break
                    with self._counting:
                        self.bytes += blob.size
                    yield left.popleft(), data
            except StoreError:
                if left and left[0] == first:
                    raise

    def _filling(self, neighbours: list[Blob], buffer: Array) -> Iterator[Array]:
        """Each one's bytes in turn, in `buffer`, from one request."""
        first, last = neighbours[0], neighbours[-1]
        chunks = self._folder.store.stream(first.name, first.start, last.start + last.size)
        room, chunk = buffer.data, memoryview(b"")
        for blob in neighbours:
            filled = 0
            while filled < blob.size:
                chunk = chunk or memoryview(next(chunks))
                count = min(len(chunk), blob.size - filled)
                room[filled : filled + count] = chunk[:count]
                chunk, filled = chunk[count:], filled + count
            yield buffer[: blob.size]
        next(chunks, None)  # a reply that is read to its end leaves its connection for the next


def _ranges(blobs: list[Blob], most_bytes: int) -> list[list[Blob]]:
    ranges: list[list[Blob]] = []
    end = None
    for blob in blobs:
        if (blob.name, blob.start) != end or blob.start + blob.size - ranges[-1][0].start > most_bytes:
            ranges.append([])
        ranges[-1].append(blob)
        end = blob.name, blob.start + blob.size
    return ranges
