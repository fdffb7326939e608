"""Make tiles on the host, each from its last whole form and the deltas after it, and copy them to a reader."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch

from shardwise.weights import device
from shardwise.weights.adapters.describe import cut
from shardwise.weights.sync.bucket.downloads import Blob, Downloads
from shardwise.weights.sync.bucket.history import History
from shardwise.weights.sync.bucket.overlaps import Overlap, Overlaps, StoredTile
from shardwise.weights.transport import changes as coding
from shardwise.weights.transport.host import Array, host_array

_Group = dict[Blob, tuple[StoredTile, list[Blob]]]  # each tile with its deltas, under its whole blob


class Rebuilder:
    """Whole tiles stream through the lanes. Their deltas are small and many, so `room` bytes of them come first."""

    def __init__(self, histories: dict[int, History], downloads: Downloads, room: int) -> None:
        self._histories, self._downloads, self._room = histories, downloads, room
        # Decoding is many short NumPy calls. Lanes that did it together would spend their time passing the GIL around.
        self._decoding = threading.Lock()

    def blobs(self, tile: StoredTile) -> list[Blob]:
        return self._histories[tile.rank].blobs(tile.number)

    def write(self, overlaps: Overlaps, views: Sequence[torch.Tensor]) -> None:
        """Fill all that these tiles overlap, casting where the dtypes differ."""
        for group in self._groups(overlaps):
            self._downloads.keep((blob for _, deltas in group.values() for blob in deltas), self._room)
            self._downloads.each(group, partial(self._write_tile, group, overlaps, views))
        device.synchronize(self._downloads.devices)

    def _groups(self, tiles: Iterable[StoredTile]) -> Iterator[_Group]:
        group: _Group = {}
        filled = 0
        for tile in tiles:
            whole, *deltas = self.blobs(tile)
            nbytes = sum(blob.size for blob in deltas)
            if group and filled + nbytes > self._room:
                yield group
                group, filled = {}, 0
            group[whole] = tile, deltas
            filled += nbytes
        if group:
            yield group

    def _write_tile(
        self, group: _Group, overlaps: Overlaps, views: Sequence[torch.Tensor], whole: Blob, data: Array
    ) -> None:
        tile, deltas = group[whole]
        dtype = device.dtype_named(tile.dtype)
        bits = data.view(f"i{dtype.itemsize}")
        for blob in deltas:
            coded = self._downloads.take(blob)
            with self._decoding:
                places, steps = coding.decode(coded, tile.numel, dtype)
                bits[places] += steps
        for overlap in overlaps[tile]:
            _copy(bits, dtype, overlap, views[overlap.target])


def _copy(bits: Array, dtype: torch.dtype, overlap: Overlap, view: torch.Tensor) -> None:
    cell = bits[overlap.start : overlap.start + overlap.cell.numel].reshape(overlap.cell.size)
    source, target = overlap.box.within(overlap.cell), overlap.box.within(overlap.target_box)
    if view.is_cpu and view.dtype == dtype:  # torch would start a team of threads on every lane
        host_array(view).view(bits.dtype)[target.slices] = cell[source.slices]
        return
    with torch.inference_mode():
        cut(view, target).copy_(cut(torch.from_numpy(cell).view(dtype), source))
