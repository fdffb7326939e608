"""Block-scaled fp8 at the reader.

Whole blocks are read into a scratch buffer, from however many holders share them, and quantised
there. So the result is that of quantising the full matrix, whatever the two layouts are.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from msgspec.structs import replace

from shardwise.errors import InputError, LayoutError
from shardwise.weights import device
from shardwise.weights.adapters.describe import Description, cut
from shardwise.weights.layout import Box, Piece
from shardwise.weights.sync.rounds import Round

_MOST_SCRATCH_BYTES = 64 << 20
_FP8 = ("float8_e4m3fn", "float8_e5m2")


class Tile(NamedTuple):
    """Some whole blocks of one matrix."""

    piece: Piece  # what must be read
    blocks: torch.Tensor  # scratch: block row, row, block column, column
    weight: torch.Tensor  # where the result goes
    kept: Box  # the part of the scratch that `weight` holds
    scale: torch.Tensor

    @property
    def matrix(self) -> torch.Tensor:
        return self.blocks.flatten(2).flatten(0, 1)

    @property
    def landing(self) -> torch.Tensor:
        return cut(self.matrix, Box.whole(self.piece.box.size))

    @torch.inference_mode()
    def quantise(self) -> None:
        rows, columns = self.piece.box.size
        self.matrix[rows:].zero_()
        self.matrix[:, columns:].zero_()
        largest = torch.finfo(self.weight.dtype).max
        peak = torch.maximum(self.blocks.amax((1, 3)), -self.blocks.amin((1, 3)))
        self.scale.copy_(torch.where(peak == 0, 1.0, (peak / largest).clamp_(min=torch.finfo(torch.float32).tiny)))
        self.blocks.div_(self.scale[:, None, :, None]).clamp_(-largest, largest)
        self.weight.copy_(cut(self.matrix, self.kept))


def scratch_bytes(description: Description, budget: int) -> int:
    return min(budget // 2, _MOST_SCRATCH_BYTES) if description.quantised else 0


def rounds(description: Description, budget: int) -> list[Round]:
    """Tiles, grouped so that each group fits the scratch buffer at once."""
    room = scratch_bytes(description, budget) // 4
    groups: list[list[Tile]] = []
    scratch, used = torch.empty(0), room
    for position, quantised in description.quantised.items():
        piece, weight = description.pieces[position], description.views[position]
        height, width = quantised.block
        grid = _check(piece, quantised.block, quantised.scale, room)
        if not scratch.numel():
            scratch = device.byte_buffer(4 * room, weight.device).view(torch.float32)
        for cells in _cells(grid, room // (height * width)):
            count = cells.numel * height * width
            if used + count > room:
                groups.append([])
                used = 0
            padded = Box(_times(cells.offset, quantised.block), _times(cells.size, quantised.block))
            read, held = padded.intersect(Box.whole(piece.shape)), padded.intersect(piece.box)
            assert read and held
            blocks = scratch[used : used + count].view(cells.size[0], height, cells.size[1], width)
            scale = cut(quantised.scale.detach(), cells.within(grid))
            groups[-1].append(
                Tile(replace(piece, box=read), blocks, description.view(position, held), held.within(padded), scale)
            )
            used += count
    return [
        Round([tile.piece for tile in tiles], [tile.landing for tile in tiles], partial(_quantise, tiles))
        for tiles in groups
    ]


def _quantise(tiles: list[Tile]) -> None:
    for tile in tiles:
        tile.quantise()


def _cells(grid: Box, most: int) -> Iterator[Box]:
    return grid.split(most) if grid.numel else iter(())


def _times(cells: tuple[int, ...], block: tuple[int, int]) -> tuple[int, int]:
    return cells[0] * block[0], cells[1] * block[1]


def _check(piece: Piece, block: tuple[int, int], scale: torch.Tensor, room: int) -> Box:
    """The blocks that the piece touches, as a box of the grid of all blocks."""
    if piece.dtype not in _FP8 or min(block) < 1 or scale.dtype != torch.float32:
        raise LayoutError(f"{piece.name}: a BlockScaled needs an fp8 weight, a float32 scale and a block size")
    if block[0] * block[1] > room:
        raise InputError(f"{piece.name}: blocks of {block} need a budget of at least {8 * block[0] * block[1]} bytes")
    if not piece.box.numel:
        return Box.whole((0, 0))
    first = tuple(start // size for start, size in zip(piece.box.offset, block, strict=True))
    grid = Box(first, tuple(-(-end // size) - at for end, size, at in zip(piece.box.end, block, first, strict=True)))
    if scale.shape != grid.size:
        raise LayoutError(
            f"{piece.name}: the scale has shape {tuple(scale.shape)}, but the weight has {grid.size} blocks"
        )
    return grid
