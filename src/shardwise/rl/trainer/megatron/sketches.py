"""Sums over each logical parameter, in the order of transformers' model, so that they compare with FSDP2's."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.weights import device
from shardwise.weights.adapters.megatron import MegatronModel


def totals(state: MegatronModel, of_part: Callable[[Tensor], Tensor], optimizer: Any = None) -> Tensor:
    """For each parameter, the sum of `of_part` over its elements, each counted once however many ranks have it.

    `of_part` gets views of this rank's ranges of the weights, or of the masters of `optimizer`.
    """
    parts, parameters = state.logical_state(optimizer), dict(state.counterpart.named_parameters())
    sums = torch.zeros(2, len(parameters), dtype=torch.float64, device=device.current())
    for at, (name, parameter) in enumerate(parameters.items()):
        for shard in parts.get(name, []):
            sums[0, at] += of_part(shard.tensor).sum(dtype=torch.float64)
            sums[1, at] += shard.tensor.numel() / parameter.numel()
    dist.all_reduce(sums)
    return sums[0] / sums[1].round()
