"""Which tiles a reader's pieces overlap, and where each tile's elements go."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardwise.weights.layout import Box, Holding, Piece, plan
from shardwise.weights.sync.bucket.records import Tiling
from shardwise.weights.transport.changes import Changes


class StoredTile(NamedTuple):
    rank: int
    number: int
    dtype: str
    numel: int


class Overlap(NamedTuple):
    """A box that one cell of a tile shares with one of the reader's pieces."""

    start: int  # of the cell, in the tile's elements
    cell: Box
    box: Box
    target: int
    target_box: Box

    def share_of(self, changes: Changes) -> Changes:
        """Those of the tile's changes that lie here, with their places in the target."""
        places, steps = changes.within(self.start, self.start + self.cell.numel)
        if self.cell == self.target_box or not len(places):
            return Changes(places, steps)
        coordinates = np.stack(np.unravel_index(places, self.cell.size), axis=1) + self.cell.offset
        if self.box != self.cell:
            inside = ((coordinates >= self.box.offset) & (coordinates < self.box.end)).all(axis=1)
            coordinates, steps = coordinates[inside], steps[inside]
        in_target = tuple((coordinates - self.target_box.offset).T)
        return Changes(np.asarray(np.ravel_multi_index(in_target, self.target_box.size)), steps)


Overlaps = dict[StoredTile, list[Overlap]]


class _Cells:
    """Those of one stored piece, to be searched by box."""

    def __init__(self, cells: list[tuple[StoredTile, int, Box]]) -> None:
        self._cells = cells
        self._starts = np.array([box.offset for _, _, box in cells])
        self._ends = np.array([box.end for _, _, box in cells])

    def meeting(self, box: Box) -> list[tuple[StoredTile, int, Box]]:
        meets = ((self._starts < box.end) & (self._ends > box.offset)).all(axis=1)
        return [self._cells[at] for at in np.flatnonzero(meets)]


def find_overlaps(tilings: Sequence[Tiling], stages: Sequence[Holding]) -> list[Overlaps]:
    """For each stage's pieces, given every rank's tiling; or the planner's `LayoutError`."""
    # A replica is always read from the first rank that has it, so that neighbouring tiles are read together.
    firsts: dict[Piece, tuple[int, int]] = {}
    for rank, tiling in enumerate(tilings):
        for position, piece in enumerate(tiling.pieces):
            firsts.setdefault(piece, (rank, position))
    sources = list(firsts.values())
    targets = [(stage, at, piece) for stage, pieces in enumerate(stages) for at, piece in enumerate(pieces)]
    copies = plan([list(firsts)], [piece for _, _, piece in targets])

    cells = _cells_of(tilings, {sources[copy.source] for copy in copies})
    found: list[Overlaps] = [{} for _ in stages]
    for copy in copies:
        stage, at, piece = targets[copy.target]
        for tile, start, cell in cells[sources[copy.source]].meeting(copy.box):
            shared = cell.intersect(copy.box)
            assert shared
            found[stage].setdefault(tile, []).append(Overlap(start, cell, shared, at, piece.box))
    return [dict(sorted(each.items())) for each in found]


def _cells_of(tilings: Sequence[Tiling], pieces: set[tuple[int, int]]) -> dict[tuple[int, int], _Cells]:
    """For these pieces, each given by its rank and position."""
    found = defaultdict(list)
    for rank in {rank for rank, _ in pieces}:
        tiling = tilings[rank]
        for number, cells in enumerate(tiling.tiles):
            tile = StoredTile(rank, number, tiling.dtype(number), tiling.numel(number))
            for cell, start in zip(cells, accumulate((cell.box.numel for cell in cells), initial=0), strict=False):
                found[rank, cell.piece].append((tile, start, cell.box))
    return {piece: _Cells(found[piece]) for piece in pieces}
