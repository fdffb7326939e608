"""Write one rank's file of a checkpoint to a store, as a multipart upload within the budget."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import xxhash

from shardwise.base.sizes import format_bytes
from shardwise.errors import InputError
from shardwise.weights import device, disk
from shardwise.weights.adapters.describe import cut
from shardwise.weights.checkpoint.manifest import FileRecord
from shardwise.weights.checkpoint.places import CONNECTIONS, Url, part_bytes_for
from shardwise.weights.checkpoint.writing import lay_out
from shardwise.weights.layout import Box, Piece
from shardwise.weights.store import LEAST_PART_BYTES
from shardwise.weights.transport.host import Array, host_array
from shardwise.weights.transport.lanes import Lanes
from shardwise.weights.transport.packing import Packed

_PREFERRED_PART_BYTES = 16 << 20
# A reader downloads whole segments, to check them, so they are short. But each is a line of the manifest.
_LEAST_SEGMENT_BYTES, _MOST_SEGMENT_BYTES, _SEGMENTS = 256 << 10, 16 << 20, 4096


class _Borrowed(np.ndarray):
    """A tensor's own bytes. They keep it alive, since after a failure the client may still hold them."""

    owner: torch.Tensor


def upload_file(url: Url, pieces: Sequence[Piece], views: Sequence[torch.Tensor], lanes: Lanes) -> FileRecord:
    """Dense tensors in host memory are sent from where they are. Any other is copied, a few parts at a time."""
    header, views = lay_out(pieces, views)
    nbytes = sum(view.nbytes for view in views)
    part_bytes, at_once = _parts(url, len(header) + nbytes, sum(v.nbytes for v in views if not _is_sendable(v)), lanes)
    checksums = _Checksums(min(max(_LEAST_SEGMENT_BYTES, nbytes // _SEGMENTS), _MOST_SEGMENT_BYTES))

    def chunks() -> Iterator[bytes | Array]:
        yield header
        for view in views:
            for chunk in _bytes_of(view, lanes):
                checksums.add(chunk)
                yield chunk

    url.store.write_parts(url.key, chunks(), part_bytes, at_once)
    url.store.make_durable(url.key)
    return FileRecord(url.name, [(len(header), xxhash.xxh3_64_hexdigest(header)), *checksums.finish()])


def _parts(url: Url, nbytes: int, copied_bytes: int, lanes: Lanes) -> tuple[int, int]:
    """The size of a part, and how many may be under way while the next is filled."""
    room = lanes.budget - 3 * lanes.batch_bytes  # the lane's buffer, a temporary, and the newest chunk
    if copied_bytes <= room:
        return part_bytes_for(nbytes, _PREFERRED_PART_BYTES), CONNECTIONS
    part_bytes = part_bytes_for(nbytes, min(max(LEAST_PART_BYTES, room // (CONNECTIONS + 1)), _PREFERRED_PART_BYTES))
    if room < 2 * part_bytes:
        raise InputError(
            f"a budget of {format_bytes(lanes.budget)} is too small to write {url}: these tensors must be copied, in "
            f"parts of {format_bytes(part_bytes)}; give at least {format_bytes(2 * part_bytes + (6 << 20))}"
        )
    return part_bytes, min(CONNECTIONS, room // part_bytes - 1)


def _is_sendable(view: torch.Tensor) -> bool:
    return view.device == device.HOST and view.is_contiguous() and not disk.holds(view)


def _bytes_of(view: torch.Tensor, lanes: Lanes) -> Iterator[Array]:
    """The elements in row-major order, in chunks that will not change."""
    if not view.numel():
        return
    if _is_sendable(view):
        borrowed = host_array(view.view(-1)).view(np.uint8).view(_Borrowed)
        borrowed.owner = view
        for start in range(0, len(borrowed), _PREFERRED_PART_BYTES):
            yield borrowed[start : start + _PREFERRED_PART_BYTES]
        return
    for box in Box.whole(view.shape).split(lanes.batch_bytes // view.itemsize):
        packed = Packed([cut(view, box)], view.dtype, lanes.buffers.lazy(0))
        packed.gather()
        yield packed.bytes.copy()
        disk.release(cut(view, box))


class _Checksums:
    """Cuts a stream into segments of one length, and hashes each."""

    def __init__(self, segment_bytes: int) -> None:
        self._segment_bytes, self._filled, self._digest = segment_bytes, 0, xxhash.xxh3_64()
        self._segments: list[tuple[int, str]] = []

    def add(self, chunk: Array) -> None:
        rest = chunk.data
        while rest:
            part = rest[: self._segment_bytes - self._filled]
            self._digest.update(part)
            rest, self._filled = rest[len(part) :], self._filled + len(part)
            if self._filled == self._segment_bytes:
                self.finish()

    def finish(self) -> list[tuple[int, str]]:
        """End the current segment, and give the length and checksum of each so far."""
        if self._filled:
            self._segments.append((self._filled, self._digest.hexdigest()))
            self._filled = 0
            self._digest.reset()
        return self._segments
