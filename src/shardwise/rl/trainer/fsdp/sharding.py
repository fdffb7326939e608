"""Shard a model with FSDP2, and put its shards where they rest."""

from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

from shardwise.rl.model.build import blocks
from shardwise.rl.trainer.fsdp import dispatch
from shardwise.rl.trainer.fsdp.mesh import Meshes, data_parallel
from shardwise.rl.trainer.settings import Tier
from shardwise.weights import device, disk
from shardwise.weights.adapters.module import materialise


def shard(
    model: Any, experts: Collection[nn.Module], meshes: Meshes, compute: torch.dtype, tier: Tier, folder: Path
) -> None:
    """Takes a model on the meta device, and leaves its shards allocated but not filled.

    `experts` are the modules that `trainer.ep` has split. Each is sharded only over the ranks that have the same ones.
    """
    on = device.current()
    options: dict[str, Any] = {
        # The model casts its own inputs; rounding positions or rotary angles to bf16 would change it.
        "mp_policy": MixedPrecisionPolicy(compute, torch.float32, cast_forward_inputs=False),
        "offload_policy": OffloadPolicy() if tier == "none" else CPUOffloadPolicy(tier == "host" and on != device.HOST),
    }
    for module in experts:
        assert meshes.experts
        _shard_group(module, meshes.experts, shard_placement_fn=partial(_place_experts, meshes.experts), **options)
    for block in blocks(model):
        _shard_group(block, meshes.dense, **options)
    _shard_group(model, meshes.dense, **options)  # the root has the embedding and the head, so a tie stays in one group
    if experts:
        _gather_ahead(blocks(model), experts)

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


def _shard_group(module: Any, mesh: DeviceMesh, **options: Any) -> None:
    """Make one group of the module's parameters that are in none yet."""
    mesh = data_parallel(mesh)
    fully_shard(module, mesh=mesh, **options)
    # The loss has the global denominator already. One rank would divide by 1, in a pass of its own.
    if mesh.size() > 1:
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)


def _place_experts(mesh: DeviceMesh, parameter: nn.Parameter) -> Shard:
    return Shard(dispatch.shard_dim(parameter.shape, mesh["ep"].size(), mesh["shard"].size()))


def _gather_ahead(layers: list[Any], experts: Collection[nn.Module]) -> None:
    """FSDP2 overlaps its gathers by letting the host run ahead, but the host waits wherever tokens travel."""
    for at, layer in enumerate(layers):
        own = [module for module in layer.modules() if module in experts]
        layer.set_modules_to_forward_prefetch([*own, *layers[at + 1 : at + 2]])


def _release_pages(file: torch.Tensor, module: nn.Module, inputs: object, output: Any) -> None:
    disk.release(file)
    hidden = output[0] if isinstance(output, tuple) else output
    if isinstance(hidden, torch.Tensor) and hidden.requires_grad:
        hidden.register_hook(lambda _: disk.release(file))
