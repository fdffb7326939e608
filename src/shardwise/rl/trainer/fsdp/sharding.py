"""Shard a model with FSDP2, and put its shards where they rest."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from shardwise.rl.model.build import blocks
from shardwise.rl.trainer.settings import Tier
from shardwise.weights import device, disk
from shardwise.weights.adapters.module import materialise


def shard(model: Any, mesh: DeviceMesh, compute: torch.dtype, tier: Tier, folder: Path) -> None:
    """Takes a model on the meta device, and leaves its shards allocated but not filled."""
    on = device.current()
    options: dict[str, Any] = {
        "mesh": mesh,
        # The model casts its own inputs; rounding positions or rotary angles to bf16 would change it.
        "mp_policy": MixedPrecisionPolicy(compute, torch.float32, cast_forward_inputs=False),
        "offload_policy": OffloadPolicy() if tier == "none" else CPUOffloadPolicy(tier == "host" and on != device.HOST),
    }
    for block in blocks(model):
        fully_shard(block, **options)
    fully_shard(model, **options)  # the root has the embedding and the head, so a tie stays in one group
    for module in model.modules():
        # The loss has the global denominator already. One rank would divide by 1, in a pass of its own.
        if isinstance(module, FSDPModule) and mesh.size() > 1:
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)

    materialise(model, on if tier == "none" else device.HOST)
    for module in model.modules():
        module._buffers.update({name: each.to(on) for name, each in module._buffers.items() if each is not None})
    if tier == "disk":
        file = disk.adopt((parameter._local_tensor for parameter in model.parameters()), folder)
        for module in (*blocks(model), model):
            module.register_forward_hook(partial(_release_pages, file))


def checkpoint_activations(model: Any) -> None:
    """transformers' own switch works only in training mode, which would turn dropout on."""
    for block in blocks(model):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)


def _release_pages(file: torch.Tensor, module: nn.Module, inputs: object, output: Any) -> None:
    disk.release(file)
    hidden = output[0] if isinstance(output, tuple) else output
    if isinstance(hidden, torch.Tensor) and hidden.requires_grad:
        hidden.register_hook(lambda _: disk.release(file))
