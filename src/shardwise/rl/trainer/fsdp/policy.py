"""The trained model and its reference, laid out over the ranks."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from shardwise.errors import listed
from shardwise.rl.model.build import fp32_parameters, on_meta
from shardwise.rl.model.files import has_vision
from shardwise.rl.model.lora import Adapters, load_base
from shardwise.rl.model.vision import Vision
from shardwise.rl.trainer.fsdp import sharding, splitting
from shardwise.rl.trainer.fsdp.forward import Forward
from shardwise.rl.trainer.fsdp.precision import ExactParameters
from shardwise.rl.trainer.fsdp.towers import Towers
from shardwise.rl.trainer.messages import TrainerSetup
from shardwise.rl.trainer.settings import Tier
from shardwise.weights import device
from shardwise.weights.adapters.huggingface import compute_buffers
from shardwise.weights.adapters.module import ParameterPlace, plain_names, reshard, slots_of
from shardwise.weights.checkpoint.load import load

log = logging.getLogger(__name__)


class ShardedModel:
    forward: Forward  # from `start` on

    def __init__(self, setup: TrainerSetup) -> None:
        """What is trained is left to be loaded or restored. What is frozen always comes from the model's own files."""
        self._setup, self._device = setup, device.current()
        self.compute_dtype = device.compute_dtype(setup.model.dtype, self._device)
        self._mesh = init_device_mesh(
            self._device.type, setup.trainer.mesh_shape, mesh_dim_names=("replica", "shard", "tp")
        )
        folder, offload = setup.model.path, setup.trainer.offload

        self.model = on_meta(folder, self.compute_dtype if setup.lora.rank else torch.float32)
        self._in_fp32 = fp32_parameters(folder, self.compute_dtype)
        self._exact: list[ExactParameters] = []
        fp32_slots = self._fp32_slots(self.model)  # before the adapters change the names
        self.adapters = Adapters(self.model, setup.lora, torch.float32) if setup.lora.rank else None
        self._splits = splitting.choose(self.model, setup.trainer.tp)
        if whole := sorted({path.rpartition(".")[2] for path in self._splits.whole}):
            log.warning("trainer.tp cannot split each layer's %s, so every rank computes all of it", listed(whole))
        if setup.trainer.gradient_checkpointing:
            sharding.checkpoint_activations(self.model)
        self._lay_out(self.model, offload.params, fp32_slots)
        self._towers = Towers(self.model, self._device) if has_vision(self.model.config) else None
        self.trained: nn.Module = self.adapters or self.model
        named = {name: each for name, each in self.model.named_parameters() if each.requires_grad}
        self.parameters: list[Any] = list(named.values())
        dims, (replicas, _, tp) = self._splits.dims(self.model), setup.trainer.mesh_shape
        self._copies = torch.tensor([replicas * (1 if name in dims else tp) for name in named], device=self._device)
        self._per_head = [each for name, each in named.items() if name.rpartition(".")[0] in self._splits.per_head]

        self.reference = None
        if self.adapters:
            load_base(self.model, folder, setup.budget)
        elif setup.algorithm.kl_coef:
            self.reference = on_meta(folder, self.compute_dtype).requires_grad_(False)
            self._lay_out(self.reference, offload.reference, self._fp32_slots(self.reference))
            load(self.reference, folder, budget=setup.budget)

    def load(self) -> None:
        if self.adapters:
            self.adapters.initialise(self._setup.seed)
        else:
            load(self.model, self._setup.model.path, budget=self._setup.budget)

    def start(self) -> None:
        """Once the weights are there."""
        compute_buffers(self.model)
        settings = self._setup.model
        vision = Vision(settings.path, settings.image_options)
        self.forward = self._reference_forward = Forward(
            self.model, self._device, self.compute_dtype, vision, packing=settings.packing
        )
        if self.reference:
            packing = self.forward.obstacle is None
            self._reference_forward = Forward(self.reference, self._device, self.compute_dtype, vision, packing=packing)
        self._release_exact()

    def staged_dtypes(self) -> dict[str, torch.dtype]:
        """For each trained parameter, the dtype in which the model computes with it, and so publishes it."""
        names = plain_names(dict(self.trained.named_parameters())).values()
        return {name: torch.float32 if name in self._in_fp32 else self.compute_dtype for name in names}

    @contextmanager
    def frozen(self, *, reference: bool) -> Iterator[Forward]:
        """For passes with no gradient, through the policy or its reference."""
        with torch.no_grad(), self.adapters.switched_off() if reference and self.adapters else nullcontext():
            yield self._reference_forward if reference else self.forward
        reshard(self.reference if reference and self.reference else self.model)
        self._release_exact()

    @torch.no_grad()
    def gradients(self, *, has_images: bool = False) -> list[Tensor]:
        """This rank's shards of the finished gradient. Once for each update, as it completes the per-head sums.

        A parameter that the samples never reached has zeros here, but no `grad`, so the optimizer leaves it alone.
        `has_images` says whether any sample of the update has one, on any rank and whether it was run or not.
        """
        self._release_exact()
        unreached = self._towers.take_unreached(has_images=has_images) if self._towers else []
        if any(parameter.grad is not None for parameter in self.parameters):  # or there was no backward pass at all
            unreached += [parameter for parameter in self.parameters if parameter.grad is None]
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        for parameter in self._per_head:
            dist.all_reduce(parameter.grad._local_tensor, group=self._mesh.get_group("tp"))
        shards = [parameter.grad._local_tensor for parameter in self.parameters]
        for parameter in unreached:
            parameter.grad = None
        return shards

    def totals(self, parts: list[Tensor]) -> Tensor:
        """From this rank's part of a sum over each parameter, the whole sums, with every element counted once."""
        totals = torch.stack(parts).to(self._device, torch.float64) / self._copies
        dist.all_reduce(totals)
        return totals

    def _fp32_slots(self, model: Any) -> list[ParameterPlace]:
        return [slot for name, slot in slots_of(model).items() if name in self._in_fp32]

    def _release_exact(self) -> None:
        for each in self._exact:
            each.release()

    def _lay_out(self, model: Any, tier: Tier, fp32_slots: list[ParameterPlace]) -> None:
        splitting.split(model, self._splits, self._mesh["tp"])
        mesh = self._mesh["replica", "shard"] if self._setup.trainer.replicas > 1 else self._mesh["shard"]
        sharding.shard(model, mesh, self.compute_dtype, tier, Path(self._setup.offload_folder))
        self._exact.append(ExactParameters(model, fp32_slots, self._device))
