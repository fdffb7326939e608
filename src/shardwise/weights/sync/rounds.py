"""Weights that cannot be written in place land in scratch memory, a round at a time."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from shardwise.weights import device
from shardwise.weights.adapters.describe import Description
from shardwise.weights.adapters.shard import Value
from shardwise.weights.layout import Piece


class Round(NamedTuple):
    """Pieces that land in scratch memory, which `finish` empties before the next round uses it."""

    pieces: list[Piece]
    landings: list[torch.Tensor]
    finish: Callable[[], None]
    begin: Callable[[], None] = lambda: None


class StateWithRounds(dict[str, Value]):
    """A subscriber's state that takes more than the tensors which are written in place.

    Args:
        in_place: those tensors.
        rounds: given the budget, returns the rounds and the part of the budget that their scratch memory takes.
        begin: is called once a pull has its version and has reached the holders, before its first write.
    """

    def __init__(
        self, in_place: Mapping[str, Value], rounds: Callable[[int], tuple[list[Round], int]], begin: Callable[[], None]
    ) -> None:
        super().__init__(in_place)
        self.rounds, self.begin = rounds, begin


def devices_of(description: Description, rounds: list[Round]) -> set[torch.device]:
    """The accelerators that a pull writes to."""
    return device.accelerators([*description.views, *(view for each in rounds for view in each.landings)])
