"""Which examples a step gets. There is no state, so a resume cannot shift them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

Item = TypeVar("Item")


def example_at(examples: Sequence[Item], position: int, seed: int | None, epoch_length: int = 0) -> Item:
    """The example at `position` in a stream of epochs, shuffled if there is a seed. By default an epoch has all."""
    epoch, index = divmod(position, epoch_length or len(examples))
    return examples[index if seed is None else _order(len(examples), seed, epoch)[index]]


@lru_cache(maxsize=2)
def _order(length: int, seed: int, epoch: int) -> Any:
    return np.random.RandomState(np.random.PCG64([seed, epoch])).permutation(length)  # a frozen algorithm
