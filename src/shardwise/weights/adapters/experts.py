"""Mixture-of-experts weights: stacked in memory and in some files, but logically one tensor an expert."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardwise.weights.layout import Box, Piece

# The matrices that each expert's slice of a stacked tensor consists of, top to bottom.
_MATRICES = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}


class ExpertPart(NamedTuple):
    piece: Piece
    expert: int
    matrix: int
    place: Box  # where it lies in the stacked piece


def is_stacked(name: str, shape: Sequence[int]) -> bool:
    parent, _, leaf = name.rpartition(".")
    return len(shape) == 3 and parent.endswith("experts") and leaf in _MATRICES and not shape[1] % len(_MATRICES[leaf])


def unstack(stacked: Piece) -> Iterator[ExpertPart]:
    """The parts of single experts' matrices that a box of a stacked tensor contains."""
    matrices = _MATRICES[stacked.name.rpartition(".")[2]]
    _, rows, columns = stacked.shape
    rows //= len(matrices)
    for expert in range(stacked.box.offset[0], stacked.box.end[0]):
        for position, matrix in enumerate(matrices):
            whole = Box((expert, position * rows, 0), (1, rows, columns))
            if held := whole.intersect(stacked.box):
                names = tuple(f"{name.rpartition('.')[0]}.{expert}.{matrix}.weight" for name in stacked.names)
                box = Box(held.within(whole).offset[1:], held.size[1:])
                piece = Piece(names, (rows, columns), box, stacked.dtype)
                yield ExpertPart(piece, expert, position, held.within(stacked.box))
