"""Which examples a step gets. There is no state, so a resume cannot shift them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

Item = TypeVar("Item")


def take(examples: Sequence[Item], position: int, count: int, seed: int | None, epoch_length: int = 0) -> list[Item]:
    """The examples from `position` on, in a stream of epochs. By default an epoch has all of them."""
    places = (divmod(at, epoch_length or len(examples)) for at in range(position, position + count))
    return [examples[index if seed is None else _order(len(examples), seed, epoch)[index]] for epoch, index in places]


@lru_cache(maxsize=2)
def _order(length: int, seed: int, epoch: int) -> Any:
    return np.random.RandomState(np.random.PCG64([seed, epoch])).permutation(length)  # a frozen algorithm
