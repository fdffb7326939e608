"""Host memory as NumPy arrays, and many small copies in few calls.

Calling torch costs more than copying a few kilobytes, and an MoE model has tens of thousands of such tensors.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from shardwise.weights.device.addresses import array_at

Array = np.ndarray[Any, Any]
Assignment = tuple[Array, Any, Array]  # target[index] = source

_SHORTEST_SCATTER = 4


def host_array(tensor: torch.Tensor) -> Array:
    """The bits of a host tensor, valid while its storage stays where it is.

    Unlike `Tensor.numpy`, this takes every dtype and leaves the storage resizable.
    """
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return array_at(tensor.data_ptr(), tensor.shape, f"u{tensor.itemsize}", strides)


def assignments(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> Iterator[Assignment]:
    """Copy each source to its target. All have one shape and dtype, and each side has one stride.

    Evenly spaced sources, as in an arena or a packed batch, are scattered by a single assignment.
    """
    # Whatever is contiguous on both sides becomes one opaque item, which NumPy moves with one memcpy.
    itemsize, item = targets[0].itemsize, 1
    dims = list(zip(targets[0].shape, targets[0].stride(), sources[0].stride(), strict=True))
    while dims and (dims[-1][0] == 1 or dims[-1][1:] == (item, item)):
        item *= dims.pop()[0]

    def spaced(first: int, count: int, gap: int, side: int) -> Array:
        strides = [gap, *(dim[side] * itemsize for dim in dims)]
        return array_at(first, [count, *(dim[0] for dim in dims)], f"V{item * itemsize}", strides)

    moves = sorted((source.data_ptr(), target.data_ptr()) for target, source in zip(targets, sources, strict=True))
    origins, places = zip(*moves, strict=True)
    gaps = [after - before for before, after in pairwise(origins)]
    for start, stop in even_runs(gaps, len(moves)):
        first, last = min(places[start:stop]), max(places[start:stop])
        source = spaced(origins[start], stop - start, gaps[start] if stop - start > 1 else 0, 2)
        anywhere = spaced(first, last - first + 1, 1, 1)  # entry `i` is such a tensor at byte `i`
        if stop - start >= _SHORTEST_SCATTER and not np.may_share_memory(anywhere, source):
            yield anywhere, np.array(places[start:stop]) - first, source
        else:  # NumPy would guard against an overlap by copying the source
            for at in range(start, stop):
                yield spaced(places[at], 1, 0, 1), ..., spaced(origins[at], 1, 0, 2)


def even_runs(gaps: Sequence[object], longest: int) -> Iterator[tuple[int, int]]:
    """The ranges of items that have equal gaps between them. There is one more item than gaps."""
    start = 0
    while start <= len(gaps):
        stop = start + 1
        while stop <= len(gaps) and stop - start < longest and gaps[stop - 1] == gaps[start] is not None:
            stop += 1
        yield start, stop
        start = stop
