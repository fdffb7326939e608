"""What users put in a state to say which part of a tensor they hold."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from shardwise.errors import LayoutError


@dataclass(frozen=True, eq=False)
class Shard:
    """One box of a logical tensor of `shape`, starting at `offset`. `tensor` may be a strided view."""

    tensor: torch.Tensor
    shape: Sequence[int]
    offset: Sequence[int]

    def __post_init__(self) -> None:
        try:
            for name in ("shape", "offset"):
                object.__setattr__(self, name, tuple(map(operator.index, getattr(self, name))))
        except TypeError:
            raise LayoutError(
                f"a Shard's shape and offset are sequences of whole numbers, not {self.shape!r} and {self.offset!r}"
            ) from None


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
