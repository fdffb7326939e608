"""What users put in a state to say which part of a tensor they hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class Shard:
    """One box of a logical tensor of `shape`, starting at `offset`. `tensor` may be a strided view."""

    tensor: torch.Tensor
    shape: Sequence[int]
    offset: Sequence[int]


@dataclass(frozen=True, eq=False)
class BlockScaled:
    """An fp8 matrix, or a `Shard` of one, that a `Subscriber` quantises as it arrives.

    `scale` has one entry for each `block` of the full matrix that `weight` touches, and
    `weight * scale` restores the values.
    """

    weight: torch.Tensor | Shard
    scale: torch.Tensor
    block: tuple[int, int] = (128, 128)


Value = torch.Tensor | Shard | BlockScaled | Sequence[Shard | BlockScaled]
State = torch.nn.Module | Mapping[str, Value]
