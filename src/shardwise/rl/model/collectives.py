"""Collectives that gradients flow through. Every rank of a group must reach each one, forward and backward."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def exchange(rows: Tensor, to_each: list[int], from_each: list[int], group: dist.ProcessGroup) -> Tensor:
    """Send so many consecutive rows to each rank, and return those that arrive, in the order of their senders."""
    arrived: Tensor = _Exchange.apply(rows, to_each, from_each, group)  # type: ignore[no-untyped-call]
    return arrived


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, to_each: list[int], from_each: list[int], group: Any) -> Tensor:
        context.way_back = from_each, to_each, group
        arrived = rows.new_empty((sum(from_each), *rows.shape[1:]))
        dist.all_to_all_single(arrived, rows.contiguous(), from_each, to_each, group)
        return arrived

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return exchange(gradient, *context.way_back), None, None, None


def _summed(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _AddValues(torch.autograd.Function):
    """The sum over the ranks, for when they all go on to compute the same from it."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        return _summed(tensor, group)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _AddGradients(torch.autograd.Function):
    """A tensor that all ranks have, for when each goes on to compute its own part from it."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        context.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _summed(gradient, context.group), None


sum_value: Callable[[Tensor, dist.ProcessGroup], Tensor] = _AddValues.apply
sum_gradient: Callable[[Tensor, dist.ProcessGroup], Tensor] = _AddGradients.apply
