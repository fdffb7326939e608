"""Parameters that a model computes with in fp32, while the rest of it is in bf16: routers, their biases, decay rates.

FSDP2 gathers all of a layer's parameters in one dtype. These stay in their groups, which handle their gradients like
any other. For the forward pass their fp32 shards are gathered as well, and take the place of the rounded values.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from shardwise.rl.model.build import blocks
from shardwise.weights.adapters.module import ParameterPlace


class _Kept(NamedTuple):
    slot: ParameterPlace
    sharded: Any


class ExactParameters:
    def __init__(self, model: Any, slots: Iterable[ParameterPlace], on: torch.device) -> None:
        """`model` is sharded already, and holds the parameters of these slots in fp32."""
        self._on = on
        self._kept = [_Kept(slot, slot.parameter) for slot in slots]
        block_of = {module: block for block in blocks(model) for module in block.modules()}
        by_group: dict[nn.Module, list[_Kept]] = {}
        for kept in self._kept:
            by_group.setdefault(block_of.get(kept.slot.module, model), []).append(kept)
        for group, members in by_group.items():
            group.register_forward_pre_hook(partial(self._substitute, members))

    def release(self) -> None:
        """Free the gathered values. Until then a backward pass may compute a layer again, and needs them."""
        for slot, _ in self._kept:
            vars(slot.module).pop(slot.name, None)

    def _substitute(self, members: list[_Kept], *_: object) -> None:
        """Runs after FSDP2's own hook, so each slot holds its rounded parameter."""
        for slot, sharded in members:
            shard = sharded._local_tensor.detach().to(self._on)
            exact = DTensor(shard, sharded._spec, requires_grad=False).full_tensor()
            rounded = slot.parameter
            if isinstance(rounded, DTensor):  # split by tensor parallelism
                exact = distribute_tensor(exact, rounded.device_mesh, rounded.placements, src_data_rank=None)
            vars(slot.module)[slot.name] = _InPlaceOf.apply(exact, rounded)  # type: ignore[no-untyped-call]


class _InPlaceOf(torch.autograd.Function):
    """Has the value of the first tensor, and gives its gradient to the second."""

    @staticmethod
    def forward(context: Any, exact: Tensor, rounded: Tensor) -> Tensor:
        context.dtype = rounded.dtype
        return exact.view_as(exact)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient.to(context.dtype)
