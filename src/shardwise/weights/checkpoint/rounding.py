"""How much of what training changed is lost when the weights are rounded to a narrower dtype."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from shardwise.weights import device
from shardwise.weights.checkpoint.form import FileTensor
from shardwise.weights.layout import Box

Fill = Callable[[FileTensor, Box, torch.Tensor], None]

_SAMPLES_A_TENSOR, _MOST_SAMPLE_ELEMENTS = 4, 1 << 16
_BYTES_AN_ELEMENT = 32  # both versions in fp32, and the temporaries


class Loss(NamedTuple):
    undone: float  # the share of the changed weights that round to the same value as before training
    error: float  # the norm of the rounding error, over that of the update


def estimate(tensors: Iterable[FileTensor], trained: Fill, before: Fill, dtype: str, budget: int) -> Loss | None:
    """From evenly spaced blocks of each tensor, which for a small one are all of it. None if nothing has changed."""
    narrow = device.dtype_named(dtype)
    changed = undone = squared_update = squared_error = 0.0
    for tensor in tensors:
        blocks = list(Box.whole(tensor.shape).split(max(1, min(_MOST_SAMPLE_ELEMENTS, budget // _BYTES_AN_ELEMENT))))
        sampled = blocks[:: math.ceil(len(blocks) / _SAMPLES_A_TENSOR)]
        weight = math.prod(tensor.shape) / sum(box.numel for box in sampled)
        for box in sampled:
            new, old = torch.empty((2, *box.size), dtype=torch.float32, device=device.HOST)
            trained(tensor, box, new)
            before(tensor, box, old)
            moved, rounded = new != old, new.to(narrow)
            changed += weight * int(moved.sum())
            undone += weight * int((moved & (rounded == old.to(narrow))).sum())
            squared_update += weight * float(torch.dist(new, old)) ** 2
            squared_error += weight * float(torch.dist(new, rounded.float())) ** 2
    if not squared_update:
        return None
    return Loss(undone / changed, math.sqrt(squared_error / squared_update))
