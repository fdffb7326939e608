"""The back end of a reward model: a frozen sequence classifier, sharded by FSDP2."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise.rl.model.classifier import classifier_on_meta, classify
from shardwise.rl.records.arrays import Ids, as_ids
from shardwise.rl.trainer.backend import Holdings, ReadOnly
from shardwise.rl.trainer.fsdp import sharding
from shardwise.rl.trainer.fsdp.backend import local_parts
from shardwise.rl.trainer.fsdp.mesh import build_meshes
from shardwise.rl.trainer.fsdp.precision import ExactParameters
from shardwise.rl.trainer.messages import TOKEN_TYPES, Duty, MicroBatch, ModelLimits, TrainerSetup
from shardwise.weights import device
from shardwise.weights.adapters.module import reshard, slots_of
from shardwise.weights.checkpoint.load import load


class ClassifierBackend(ReadOnly):
    """It reads each datum whole, in a padded row, and gives the datum's one logit to every token with a weight."""

    def __init__(self, setup: TrainerSetup) -> None:
        self._device = device.current()
        dtype = device.compute_dtype(setup.model.dtype, self._device)
        self._model = classifier_on_meta(setup.model.path, dtype)
        self._model.config.get_text_config().use_cache = False
        in_fp32 = [slot for slot in slots_of(self._model).values() if slot.parameter.dtype != dtype]
        meshes, tier = build_meshes(setup.trainer), setup.trainer.offload.reference
        sharding.shard(self._model, [], meshes, dtype, tier, Path(setup.offload_folder))
        self._exact = ExactParameters(self._model, in_fp32, self._device)
        load(self._model, setup.model.path, budget=setup.budget)

    def start(self) -> Duty:
        ids = self._model.get_input_embeddings().weight.shape[0]
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        return Duty(ModelLimits(ids, context, "it is a classifier", ()), dist.get_rank(), reports=True)

    @torch.no_grad()
    def forward(self, micro_batches: Sequence[MicroBatch]) -> list[Tensor]:
        logits = [self._logits(batch) for batch in micro_batches]
        reshard(self._model)
        self._exact.release()
        return logits

    def state(self) -> nn.Module:
        model: nn.Module = self._model
        return model

    def holdings(self) -> Holdings:
        return Holdings(weights=local_parts(self._model.parameters()))

    def _logits(self, batch: MicroBatch) -> Tensor:
        sequences = [entry.datum.read("tokens") for entry in batch.entries]
        types = [entry.datum.read(TOKEN_TYPES) for entry in batch.entries if TOKEN_TYPES in batch.columns]
        logits = classify(self._model, sequences or [self._filler()], self._device, types)
        owners = np.arange(len(sequences)).repeat([len(entry.trained()) for entry in batch.entries])
        return logits[device.upload(torch.from_numpy(owners), self._device)]

    def _filler(self) -> Ids:
        """What a rank with no datum reads, to join the others' collectives. BART's and T5's kind need an end."""
        end = getattr(self._model.config.get_text_config(), "eos_token_id", None)
        return as_ids([0, end if isinstance(end, int) else 0])
