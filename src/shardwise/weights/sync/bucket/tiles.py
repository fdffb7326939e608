"""Cut a rank's pieces into tiles, which are the least that a reader fetches."""

import math
import re
from collections.abc import Iterator
from itertools import pairwise, product

from shardwise.weights.layout import Box, Piece
from shardwise.weights.sync.bucket.records import Cell, Tiling

_MOST_TILE_BYTES = 1 << 20
_LEAST_TILE_BYTES = 16 << 10
_FEWEST_TILES = 256  # so that a reader of part of a small model does not fetch all of it
_NUMBER = re.compile(r"\d+")


def cut_into_tiles(pieces: list[Piece], world_size: int) -> Tiling:
    """Large pieces are cut along every dimension, and small ones share a tile.

    The same cell of every layer's tensor comes in one run, so that a reader of any one slice needs few ranges.
    """
    model_bytes = world_size * sum(piece.nbytes for piece in pieces)
    most = min(max(model_bytes // _FEWEST_TILES, _LEAST_TILE_BYTES), _MOST_TILE_BYTES)

    def order(cell: Cell) -> tuple[str, str, Box, list[int]]:
        piece = pieces[cell.piece]
        return piece.dtype, _NUMBER.sub("", piece.name), cell.box, list(map(int, _NUMBER.findall(piece.name)))

    cells = [Cell(at, box) for at, piece in enumerate(pieces) for box in _grid(piece.box, most // piece.itemsize)]
    tiles: list[list[Cell]] = []
    filled, dtype = 0, ""
    for cell in sorted(cells, key=order):
        piece = pieces[cell.piece]
        nbytes = cell.box.numel * piece.itemsize
        if piece.dtype != dtype or filled + nbytes > most:
            tiles.append([])
            filled, dtype = 0, piece.dtype
        tiles[-1].append(cell)
        filled += nbytes
    return Tiling(pieces, tiles)


def _grid(box: Box, most: int) -> Iterator[Box]:
    """Halves the longest side until a cell fits, so the cuts fall where tensor parallelism has its own."""
    if not box.numel:
        return
    counts, sides = [1] * len(box.size), list(box.size)
    while math.prod(sides) > most:
        dim = sides.index(max(sides))
        counts[dim] *= 2
        sides[dim] = -(-box.size[dim] // counts[dim])
    cuts = [
        sorted({start + size * part // count for part in range(count + 1)})
        for start, size, count in zip(box.offset, box.size, counts, strict=True)
    ]
    for ranges in product(*map(pairwise, cuts)):
        yield Box(tuple(start for start, _ in ranges), tuple(stop - start for start, stop in ranges))
