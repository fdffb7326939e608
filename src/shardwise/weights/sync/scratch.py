"""Lay tensors in one scratch buffer, a round at a time."""

from collections.abc import Mapping, Sequence

import torch

from shardwise.weights import device

_ALIGNMENT = 64

Unit = Mapping[str, torch.Tensor]
"""Tensors, on any device or none, that must be in the buffer together."""


def room_for(units: Sequence[Unit], wanted: int) -> int:
    """`wanted` bytes; but no more than all units need, and no less than the largest does."""
    sizes = [sum(map(_aligned, unit.values())) for unit in units]
    return max([min(wanted, sum(sizes)), *sizes])


def fill_rounds(units: Sequence[Unit], room: int, on: torch.device) -> list[list[tuple[int, dict[str, torch.Tensor]]]]:
    """For each round: the numbers of its units, each with tensors like its own in the buffer."""
    scratch, used = device.byte_buffer(room, on), room + 1
    rounds: list[list[tuple[int, dict[str, torch.Tensor]]]] = []
    for number, unit in enumerate(units):
        if used + sum(map(_aligned, unit.values())) > room:
            rounds.append([])
            used = 0
        placed = {}
        for name, like in unit.items():
            placed[name] = scratch[used : used + like.nbytes].view(like.dtype).as_strided(like.shape, like.stride())
            used += _aligned(like)
        rounds[-1].append((number, placed))
    return rounds


def _aligned(tensor: torch.Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
