"""Who holds which box of which logical tensor."""

from collections.abc import Sequence

import msgspec

from shardwise.errors import LayoutError
from shardwise.weights.layout.box import Box
from shardwise.weights.layout.dtypes import DTYPES


class Piece(msgspec.Struct, frozen=True, array_like=True):
    """One box of one logical tensor. A tied weight has several names."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    box: Box
    dtype: str
    rounded: bool = False  # the owner has more precise values than these

    def __post_init__(self) -> None:
        if not self.names:
            raise LayoutError("a tensor needs a name")
        if self.dtype not in DTYPES:
            raise LayoutError(f"{self.name}: dtype {self.dtype} is not supported")
        if not self.box.fits(self.shape):
            raise LayoutError(
                f"{self.name}: size {self.box.size} at offset {self.box.offset} does not fit in shape {self.shape}"
            )

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.itemsize


Holding = Sequence[Piece]
"""All that one holder has. A holder is a rank or a file."""

Layout = Sequence[Holding]
"""Each holder's pieces, by holder number."""
