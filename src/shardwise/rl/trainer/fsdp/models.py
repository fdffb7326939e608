"""A model laid out over the ranks: one that is trained, or a frozen one."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise.errors import listed
from shardwise.rl.model.build import fp32_parameters, on_meta
from shardwise.rl.model.files import has_vision
from shardwise.rl.model.lora import Adapters, load_base
from shardwise.rl.model.vision import Vision
from shardwise.rl.trainer.fsdp import dispatch, sharding, splitting, unsharded
from shardwise.rl.trainer.fsdp.division import Division
from shardwise.rl.trainer.fsdp.forward import Forward
from shardwise.rl.trainer.fsdp.mesh import Meshes
from shardwise.rl.trainer.fsdp.precision import ExactParameters
from shardwise.rl.trainer.fsdp.towers import Towers
from shardwise.rl.trainer.messages import Duty, ModelLimits, TrainerSetup
from shardwise.rl.trainer.settings import Tier
from shardwise.weights import device
from shardwise.weights.adapters.huggingface import compute_buffers
from shardwise.weights.adapters.module import ParameterPlace, plain_names, reshard, slots_of
from shardwise.weights.checkpoint.load import load

log = logging.getLogger(__name__)


class ShardedModel:
    """What every model has: its shards, and a way to run it."""

    model: Any
    forward: Forward  # from `start` on
    forward_class = Forward
    _stand_ins: ExactParameters | unsharded.Unsharded

    def __init__(self, setup: TrainerSetup, meshes: Meshes) -> None:
        self._setup, self._meshes, self._device = setup, meshes, device.current()
        self.compute_dtype = device.compute_dtype(setup.model.dtype, self._device)
        self._in_fp32 = fp32_parameters(setup.model.path, self.compute_dtype)
        self._vision = Vision(setup.model.path, setup.model.image_options)

    def start(self) -> Duty:
        """Make it ready to run, once the weights are there."""
        packing, row_group = self._setup.model.packing, self._meshes.row
        self.forward = self.forward_class(
            self.model, self._device, self.compute_dtype, self._vision, packing=packing, row_group=row_group
        )
        self.release()
        return self.duty()

    def duty(self) -> Duty:
        """What data the started model takes, and which of it this rank."""
        text = self.model.config.get_text_config()
        context = self._setup.model.context or getattr(text, "max_position_embeddings", None)
        ids = self.model.get_input_embeddings().weight.shape[0]
        share, place = divmod(dist.get_rank(), self._setup.trainer.cp * self._setup.trainer.tp)
        return Duty(ModelLimits(ids, context, self.forward.obstacle, self._placeholders()), share, reports=place == 0)

    def count_image_tokens(self, image: bytes) -> int:
        """How many tokens stand for an image."""
        tokens = self._vision.expand(str(self._vision.processor.image_token), [image])
        return int(np.isin(tokens, self._placeholders()).sum())

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """For passes with no gradient."""
        with torch.no_grad():
            yield
        reshard(self.model)
        self.release()

    def release(self) -> None:
        """Take back what a finished pass has put in the parameters' places."""
        self._stand_ins.release()

    def _on_meta(self, dtype: torch.dtype) -> Any:
        return on_meta(self._setup.model.path, dtype)

    def _placeholders(self) -> tuple[int, ...]:
        config = self.model.config
        image_id = getattr(config, "image_token_id", None) if has_vision(config) else None
        return () if image_id is None else (image_id,)

    def _fp32_slots(self) -> list[ParameterPlace]:
        return [slot for name, slot in slots_of(self.model).items() if name in self._in_fp32]

    def _lay_out(self, tier: Tier, fp32_slots: list[ParameterPlace]) -> None:
        """Divide the model, which is on the meta device, and give this rank's shards their memory."""
        self._division = Division(self.model, self._setup.trainer)
        splitting.split(self.model, self._division.splits, self._meshes.dense["tp"])
        experts = [self.model.get_submodule(path) for path in self._division.experts]
        for module in experts:
            dispatch.split(module, self._meshes)
        if unsharded.suits(self.model, self._meshes.dense, self.compute_dtype, tier):
            self._stand_ins = unsharded.Unsharded(self.model, self._meshes.dense)
            return
        sharding.shard(self.model, experts, self._meshes, self.compute_dtype, tier, Path(self._setup.offload_folder))
        self._stand_ins = ExactParameters(self.model, fp32_slots, self._device)


class FrozenModel(ShardedModel):
    """The model as its own files have it, in the dtype that it computes in."""

    def __init__(self, setup: TrainerSetup, meshes: Meshes) -> None:
        super().__init__(setup, meshes)
        self.model = self._on_meta(self.compute_dtype).requires_grad_(False)
        self._lay_out(setup.trainer.offload.reference, self._fp32_slots())
        load(self.model, setup.model.path, budget=setup.budget)


class TrainedModel(ShardedModel):
    """What is trained of it is left to be loaded or restored. A base under adapters comes from the model's files."""

    def __init__(self, setup: TrainerSetup, meshes: Meshes) -> None:
        super().__init__(setup, meshes)
        self.model = self._on_meta(self.compute_dtype if setup.lora.rank else torch.float32)
        fp32_slots = self._fp32_slots()  # before the adapters change the names
        self.adapters = Adapters(self.model, setup.lora, torch.float32) if setup.lora.rank else None
        if setup.trainer.gradient_checkpointing:
            sharding.checkpoint_activations(self.model)
        self._lay_out(setup.trainer.offload.params, fp32_slots)
        splits = self._division.splits
        if whole := sorted({path.rpartition(".")[2] for path in splits.whole}):
            log.warning("trainer.tp cannot split each layer's %s, so every rank computes all of it", listed(whole))
        if self.adapters:
            load_base(self.model, setup.model.path, setup.budget)

        self._towers = Towers(self.model, self._device) if has_vision(self.model.config) else None
        self.trained: nn.Module = self.adapters or self.model
        named = {name: each for name, each in self.model.named_parameters() if each.requires_grad}
        self.parameters: list[Any] = list(named.values())
        copies = [self._division.copies(name, each.shape) for name, each in named.items()]
        self._copies = torch.tensor(copies, device=self._device)
        self._per_head = [each for name, each in named.items() if name.rpartition(".")[0] in splits.per_head]

    def load(self) -> None:
        if self.adapters:
            self.adapters.initialise(self._setup.seed)
        else:
            load(self.model, self._setup.model.path, budget=self._setup.budget)

    def start(self) -> Duty:
        compute_buffers(self.model)
        return super().start()

    def staged_dtypes(self) -> dict[str, torch.dtype]:
        """For each trained parameter, the dtype in which the model computes with it, and so publishes it."""
        names = plain_names(dict(self.trained.named_parameters())).values()
        return {name: torch.float32 if name in self._in_fp32 else self.compute_dtype for name in names}

    @torch.no_grad()
    def gradients(self, *, has_images: bool = False) -> list[Tensor]:
        """This rank's shards of the finished gradient. Once for each update, as it completes the per-head sums.

        A parameter that the data never reached has zeros here, but no `grad`, so the optimizer leaves it alone.
        `has_images` says whether any datum of the update has one, on any rank and whether it was run or not.
        """
        unreached = self._towers.take_unreached(has_images=has_images) if self._towers else []
        if any(parameter.grad is not None for parameter in self.parameters):  # or there was no backward pass at all
            unreached += [parameter for parameter in self.parameters if parameter.grad is None]
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        for parameter in self._per_head:
            dist.all_reduce(parameter.grad._local_tensor, group=self._meshes.dense.get_group("tp"))
        shards = [parameter.grad._local_tensor for parameter in self.parameters]
        for parameter in unreached:
            parameter.grad = None
        return shards

    def drop_gradient(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        if self._towers:
            self._towers.forget()

    def totals(self, parts: list[Tensor]) -> Tensor:
        """From this rank's part of a sum over each parameter, the whole sums, with every element counted once."""
        totals = torch.stack(parts).to(self._device, torch.float64) / self._copies
        dist.all_reduce(totals)
        return totals
