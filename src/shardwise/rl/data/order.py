"""The order in which rows come, epoch after epoch. It depends on nothing but the seed, so a resume cannot shift it."""

import zlib
from collections.abc import Sequence

import numpy as np


class Epochs:
    """An endless series of indices into `length` rows, shuffled if there is a seed.

    Args:
        epoch_length: how many of the rows an epoch has; by default all.
        name: of a source. Sources of one length would otherwise be shuffled alike.
    """

    def __init__(self, length: int, seed: int | None, epoch_length: int = 0, name: str = "") -> None:
        self._length, self._epoch_length = length, epoch_length or length
        self._seed, self._salt = seed, [zlib.crc32(name.encode())] if name else []
        self._epoch = -1
        self._order: Sequence[int] = ()

    @property
    def reachable(self) -> int:
        """Only indices below this ever come."""
        return self._epoch_length if self._seed is None else self._length

    def index_at(self, position: int) -> int:
        epoch, place = divmod(position, self._epoch_length)
        if self._seed is None:
            return place
        if epoch != self._epoch:
            random = np.random.RandomState(np.random.PCG64([self._seed, epoch, *self._salt]))  # a frozen algorithm
            self._epoch, self._order = epoch, random.permutation(self._length).tolist()
        return self._order[place]
