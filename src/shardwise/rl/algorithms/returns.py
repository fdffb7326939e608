"""Advantages that differ from token to token. Each array has an entry for each sampled token of one episode."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardwise.rl.records.arrays import Reals, as_reals


def gae(rewards: Reals, values: Reals, gamma: float, lam: float) -> tuple[Reals, Reals]:
    """Generalised advantage estimation: the advantages, not yet whitened, and the returns that a critic learns.

    A token's value is that of the state before it. After the last token the value is 0.
    """
    exact = values.astype(np.float64)
    errors = rewards - exact
    errors[:-1] += gamma * exact[1:]
    advantages = _discounted_sums(errors, gamma * lam)
    return as_reals(advantages), as_reals(advantages + exact)


def whitened(advantages: Sequence[Reals]) -> list[Reals]:
    """With a mean of 0 and a variance of 1 over the tokens of all the episodes. If all are equal, they become 0."""
    count = sum(map(len, advantages))
    mean = math.fsum(each.sum(dtype=np.float64) for each in advantages) / max(1, count)
    squares = math.fsum(np.square(each.astype(np.float64) - mean).sum() for each in advantages)
    spread = math.sqrt(squares / max(1, count - 1) + 1e-8)
    return [as_reals((each.astype(np.float64) - mean) / spread) for each in advantages]


def _discounted_sums(terms: NDArray[np.float64], factor: float) -> NDArray[np.float64]:
    """Entry i is the sum of `factor ** k * terms[i + k]`. Each round doubles how many terms an entry has."""
    sums, reach = terms.copy(), 1
    while reach < len(sums):
        sums[:-reach] += factor**reach * sums[reach:]
        reach *= 2
    return sums
