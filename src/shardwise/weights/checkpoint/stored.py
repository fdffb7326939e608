"""A file as a holder of pieces."""

from math import prod
from pathlib import Path
from typing import NamedTuple

from shardwise.weights.adapters import experts
from shardwise.weights.layout import Piece


class StoredPiece(NamedTuple):
    piece: Piece
    start: int  # in bytes, from the start of the file
    strides: tuple[int, ...]

    @staticmethod
    def row_major(piece: Piece, start: int) -> "StoredPiece":
        size = piece.box.size
        return StoredPiece(piece, start, tuple(prod(size[dim + 1 :]) for dim in range(len(size))))


class StoredFile(NamedTuple):
    path: Path
    stored: list[StoredPiece]

    def with_experts_apart(self) -> "StoredFile":
        """As they are in every state."""
        logical = []
        for piece, start, strides in self.stored:
            if not experts.is_stacked(piece.name, piece.shape):
                logical.append(StoredPiece(piece, start, strides))
                continue
            for part in experts.unstack(piece):
                skipped = part.place.start(strides) * piece.itemsize
                logical.append(StoredPiece(part.piece, start + skipped, strides[1:]))
        return StoredFile(self.path, logical)

    @property
    def pieces(self) -> list[Piece]:
        return [each.piece for each in self.stored]
