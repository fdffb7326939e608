"""What a generator chose for each token, beside the token: the ids that it drew among, and the experts.

Entry i is about the prediction of token i, as a log-probability is. So its experts are those that read token i - 1.
"""

from array import array
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.rl.records.arrays import Ids, as_ids

Experts = NDArray[np.integer[Any]]
"""[tokens, layers that have a router, experts for a token], in the narrowest type that holds their numbers."""

MOST_LISTED = 64
"""A nucleus of up to so many ids is kept whole. Of a wider one only the size is, as it may have tens of thousands."""


class Nuclei(NamedTuple):
    """For each of some sampled tokens, the ids that top-p and top-k left to draw it from."""

    sizes: Ids
    others: Ids  # end to end, the members of each listed nucleus other than the token that was drawn

    def counts(self) -> Ids:
        """How many of `others` belong to each token."""
        return np.where(self.sizes <= MOST_LISTED, self.sizes - 1, 0)

    def first(self, tokens: int) -> "Nuclei":
        return Nuclei(self.sizes[:tokens], self.others[: self.counts()[:tokens].sum()])


class NucleusLog:
    """Collects a reply's nuclei, a token at a time."""

    def __init__(self) -> None:
        self._sizes, self._others = array("i"), array("i")

    def add(self, token: int, size: int, likeliest: NDArray[Any]) -> None:
        """`likeliest` has the first `MOST_LISTED` ids in the order of their probability."""
        self._sizes.append(size)
        if 1 < size <= MOST_LISTED:
            self._others.extend([int(other) for other in likeliest[:size].tolist() if other != token])

    def nuclei(self) -> Nuclei:
        return Nuclei(as_ids(self._sizes).copy(), as_ids(self._others).copy())


class Choices(NamedTuple):
    """Those for consecutive tokens of a datum. The arrays are a span's own."""

    start: int
    nuclei: Nuclei | None = None
    experts: Experts | None = None


class RoutingShape(NamedTuple):
    """How a mixture of experts routes."""

    layers: tuple[int, ...]  # the numbers of those that have a router
    experts: int  # in each of them
    chosen: int  # for each token

    @property
    def dtype(self) -> type[np.integer[Any]]:
        return np.uint8 if self.experts <= 1 << 8 else np.int16

    @property
    def of_a_token(self) -> tuple[int, int]:
        return len(self.layers), self.chosen
