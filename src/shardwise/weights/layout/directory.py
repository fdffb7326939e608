"""A layout turned around, to be looked up by name. This is the form in which it travels.

The layers of a model are all cut alike, so each way of cutting is stored once. What remains for a
tensor is four bytes for each of its pieces.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from shardwise.weights.layout.box import Box
from shardwise.weights.layout.pieces import Holding


class Kind(NamedTuple):
    """A piece without its names."""

    shape: tuple[int, ...]
    box: Box
    dtype: str
    rounded: bool


class Spread(NamedTuple):
    """How a tensor is cut: for each of its pieces, the holder and the number of its kind."""

    holders: tuple[int, ...]
    kinds: tuple[int, ...]


class Directory(msgspec.Struct, frozen=True, array_like=True):
    kinds: list[Kind]
    spreads: list[Spread]
    tensors: dict[str, tuple[int, bytes]]  # the number of its spread, and each piece's position at its holder

    @staticmethod
    def of(layout: Iterable[Holding]) -> "Directory":
        """Needs only one holding at a time."""
        kinds: dict[tuple[object, ...], int] = {}
        rows: dict[str, list[int]] = defaultdict(list)
        for holder, holding in enumerate(layout):
            for position, piece in enumerate(holding):
                kind = kinds.setdefault((piece.shape, piece.box, piece.dtype, piece.rounded), len(kinds))
                for name in piece.names:
                    rows[name] += holder, kind, position
        spreads: dict[Spread, int] = {}
        tensors = {
            name: (
                spreads.setdefault(Spread(tuple(row[::3]), tuple(row[1::3])), len(spreads)),
                struct.pack(f"<{len(row) // 3}I", *row[2::3]),
            )
            for name, row in rows.items()
        }
        return Directory(list(map(Kind._make, kinds)), list(spreads), tensors)

    def positions(self, name: str) -> tuple[int, ...]:
        packed = self.tensors[name][1]
        return struct.unpack(f"<{len(packed) // 4}I", packed)
