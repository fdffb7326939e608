"""A file as a holder of pieces."""

from bisect import bisect_right
from collections.abc import Sequence
from math import prod
from operator import attrgetter
from typing import NamedTuple

from shardwise.errors import DamagedCheckpointError
from shardwise.weights.adapters import experts
from shardwise.weights.checkpoint.places import Place
from shardwise.weights.layout import Piece


class StoredPiece(NamedTuple):
    piece: Piece
    start: int  # in bytes, from the start of the file
    strides: tuple[int, ...]

    @staticmethod
    def row_major(piece: Piece, start: int) -> "StoredPiece":
        size = piece.box.size
        return StoredPiece(piece, start, tuple(prod(size[dim + 1 :]) for dim in range(len(size))))


class Segment(NamedTuple):
    """A run of a checkpoint's file that has a checksum."""

    path: Place
    start: int
    length: int
    digest: str

    @property
    def stop(self) -> int:
        return self.start + self.length

    def check(self, digest: str) -> None:
        if digest != self.digest:
            raise DamagedCheckpointError(
                f"{self.path} is damaged: bytes {self.start} to {self.stop} fail their checksum"
            )


class QuantisedTensor(NamedTuple):
    """The values and the scales of one tensor, each as the only piece of its file."""

    name: str
    values: "StoredFile"
    scales: "StoredFile"
    block: tuple[int, ...]  # how many elements share a scale, in each dimension of the values
    is_mxfp4: bool = False  # two values a byte, and each expert's matrix transposed

    @property
    def shape(self) -> tuple[int, ...]:
        """In the model."""
        shape = self.values.pieces[0].shape
        return (shape[0], 2 * shape[2], shape[1]) if self.is_mxfp4 else shape


class StoredFile(NamedTuple):
    path: Place
    stored: list[StoredPiece]
    segments: Sequence[Segment] = ()  # end to end, if the file is a checkpoint's
    quantised: Sequence[tuple[StoredPiece, QuantisedTensor]] = ()  # in order, each with a place beyond the file's end

    def is_quantised(self, stored: StoredPiece) -> bool:
        return bool(self.quantised) and stored.start >= self.quantised[0][0].start

    def quantised_at(self, start: int) -> tuple[StoredPiece, QuantisedTensor]:
        return self.quantised[bisect_right(self.quantised, start, key=lambda each: each[0].start) - 1]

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
        return self._replace(stored=logical)

    def segments_between(self, start: int, stop: int) -> Sequence[Segment]:
        """Those that hold any of these bytes."""
        first, last = (bisect_right(self.segments, each, key=attrgetter("stop")) for each in (start, stop - 1))
        return self.segments[first : last + 1]

    @property
    def pieces(self) -> list[Piece]:
        return [each.piece for each in self.stored]
