"""How the trainer's settings divide a model among the ranks. It is pure data: no rank and no weight is needed."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from shardwise.rl.trainer.fsdp import context, dispatch, splitting
from shardwise.rl.trainer.settings import TrainerSettings


class Cut(NamedTuple):
    """One dimension of a parameter, in `parts` as `torch.chunk` makes them."""

    dim: int
    parts: int
    stride: int  # so many consecutive ranks have the same part

    def part_of(self, rank: int) -> int:
        return rank // self.stride % self.parts


class Division:
    def __init__(self, model: Any, settings: TrainerSettings) -> None:
        """`model` has its adapters, and is not sharded yet. Raises an `InputError` if it cannot be divided so.

        A model without experts takes no notice of `trainer.ep`: it may be the teacher of one that has them.
        """
        self._settings = settings
        if settings.cp > 1:
            context.check(model)
        self.experts = dispatch.choose(model, settings.ep)  # the paths of the modules that `trainer.ep` splits
        splits = splitting.choose(model, settings.tp)
        self.splits = splits._replace(
            experts=[path for path in splits.experts if path not in self.experts],
            whole=[path for path in splits.whole if path not in self.experts],
        )
        self._tp_dims = self.splits.dims(model)
        self._of_experts = {
            name for path in self.experts for name, _ in model.get_submodule(path).named_parameters(path)
        }

    def cuts(self, name: str, shape: Sequence[int]) -> list[Cut]:
        """What leaves a rank its box of a parameter, in order. The last is FSDP2's, which a forward pass undoes."""
        if name in self._of_experts:
            _, shards, ep = self._settings.expert_mesh_shape
            return [Cut(0, ep, 1), Cut(dispatch.shard_dim(shape, ep, shards), shards, ep)]
        _, shards, tp = self._settings.mesh_shape
        if name in self._tp_dims:
            return [Cut(self._tp_dims[name], tp, 1), Cut(0, shards, tp)]
        return [Cut(0, shards, tp)]

    def copies(self, name: str, shape: Sequence[int]) -> int:
        """How many ranks hold each element of a parameter."""
        return self._settings.ranks // prod(cut.parts for cut in self.cuts(name, shape))
