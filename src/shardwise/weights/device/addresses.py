"""This process's memory, by address. Whoever uses an address must keep what lies there alive."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

# From address 1, because NumPy takes a buffer at 0 for none at all.
_ADDRESS_SPACE = memoryview((ctypes.c_char * (2**63 - 1)).from_address(1)).cast("B")


def array_at(address: int, shape: Sequence[int], dtype: str, strides: Sequence[int]) -> np.ndarray[Any, Any]:
    return np.ndarray(tuple(shape), dtype, _ADDRESS_SPACE, address - 1, strides)


def bytes_at(address: int, count: int) -> memoryview:
    return _ADDRESS_SPACE[address - 1 : address - 1 + count]
