"""The arrays that hold per-token values, from the engine to the loss."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ids = NDArray[np.int32]
Reals = NDArray[np.float32]


def as_ids(tokens: ArrayLike) -> Ids:
    return np.asarray(tokens, dtype=np.int32)


def as_reals(values: ArrayLike) -> Reals:
    return np.asarray(values, dtype=np.float32)
