"""A rank's staged copies, laid out tile after tile, and what is written of each tile."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch

from shardwise.weights.adapters.describe import Description
from shardwise.weights.layout import Box, Piece
from shardwise.weights.layout.dtypes import DTYPES
from shardwise.weights.sync import staging
from shardwise.weights.sync.bucket.records import Tiling
from shardwise.weights.transport import changes as coding
from shardwise.weights.transport.copying import CopyList

_MOST_STRETCH_BYTES = 16 << 20
_SPARSE = 16  # a stretch in which at most one element in so many has changed is searched in one go
_DENSE = 4  # a tile in which more than one in so many has changed is written whole


class Content(NamedTuple):
    """What is written of one tile."""

    data: bytes | memoryview
    changes: int = 0


class _Stretch(NamedTuple):
    """Neighbouring tiles of one dtype. Each search makes the host wait for the device, so they share one."""

    dtype: str
    lengths: list[int]  # in elements


class TiledSlots:
    """Two slots, which lie where those of a publisher over a connection would."""

    def __init__(self, tiling: Tiling, description: Description, where: staging.Slots, budget: int) -> None:
        self.tiling, self._budget = tiling, budget
        self._stretches = _stretches(tiling, min(budget // 8, _MOST_STRETCH_BYTES))
        shapes = [(sum(each.lengths),) for each in self._stretches]
        pieces = [
            Piece(("tiles",), shape, Box.whole(shape), each.dtype)
            for shape, each in zip(shapes, self._stretches, strict=True)
        ]
        self._source = staging.slots_for(pieces, description, where)
        self.aim_at(description)

    def aim_at(self, description: Description) -> None:
        """Copy from this memory from now on."""
        self._description = description
        self._copies: dict[int, CopyList] = {}

    def fill(self, slot: int) -> None:
        if slot not in self._copies:
            cells = [cell for tile in self.tiling.tiles for cell in tile]
            tiles = zip(self._tiles(slot), self.tiling.tiles, strict=True)
            parts = [part for flat, tile in tiles for part in flat.split([cell.box.numel for cell in tile])]
            pairs = [
                (part.view(cell.box.size), self._description.view(cell.piece, cell.box))
                for part, cell in zip(parts, cells, strict=True)
            ]
            self._copies[slot] = CopyList(pairs, self._budget // 2)
        self._copies[slot].run_and_wait()

    def whole(self, slot: int) -> Iterator[Content]:
        """Each tile's bytes. From a slot on the host they are not copied."""
        return map(_whole, self._tiles(slot))

    def changed(self, slot: int, base: int) -> Iterator[Content]:
        """Each tile's changes, or its bytes where those would not save half. It spoils the `base` slot."""
        slots = self._source.slots
        for stretch, old, new in zip(self._stretches, slots[base], slots[slot], strict=True):
            of_all = coding.find(old, new, len(new) // _SPARSE)
            for stop, length in zip(accumulate(stretch.lengths), stretch.lengths, strict=True):
                start = stop - length
                if of_all is None:
                    changes = coding.find(old[start:stop], new[start:stop], length // _DENSE)
                else:
                    changes = of_all.within(start, stop)
                yield _coded(changes, old[start:stop]) or _whole(new[start:stop])

    def _tiles(self, slot: int) -> Iterator[torch.Tensor]:
        for stretch, flat in zip(self._stretches, self._source.slots[slot], strict=True):
            yield from flat.split(stretch.lengths)


def _stretches(tiling: Tiling, most_bytes: int) -> list[_Stretch]:
    stretches: list[_Stretch] = []
    filled = 0
    for tile in range(len(tiling.tiles)):
        dtype, length = tiling.dtype(tile), tiling.numel(tile)
        nbytes = length * DTYPES[dtype].itemsize
        if not stretches or stretches[-1].dtype != dtype or filled + nbytes > most_bytes:
            stretches.append(_Stretch(dtype, []))
            filled = 0
        stretches[-1].lengths.append(length)
        filled += nbytes
    return stretches


def _coded(changes: coding.Changes | None, old: torch.Tensor) -> Content | None:
    if changes is None or len(changes.places) > len(old) // _DENSE:
        return None
    data: bytes | memoryview = coding.encode(changes)
    if len(data) > old.nbytes // 2:
        return None
    if old.is_cpu:  # the code waits for its upload where the old tile was, and so takes none of the budget
        room = old.view(torch.uint8).numpy().data[: len(data)]
        room[:] = data
        data = room
    return Content(data, len(changes.places))


def _whole(tile: torch.Tensor) -> Content:
    return Content(tile.view(torch.uint8).cpu().numpy().data)
