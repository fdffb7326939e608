"""One trainer rank, as the driver sees it."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardwise import device, disk
from shardwise.adapters.huggingface import compute_buffers
from shardwise.adapters.module import plain_names
from shardwise.checkpoint.background import PendingSave
from shardwise.checkpoint.load import load
from shardwise.checkpoint.restore import restore
from shardwise.checkpoint.save import save
from shardwise.data.batching import Update
from shardwise.data.rollout import Sampling
from shardwise.distributed import open_store
from shardwise.errors import CheckpointError
from shardwise.memory import Holder
from shardwise.sync.messages import SLOTS, Mode
from shardwise.sync.publisher import Publisher
from shardwise.trainer.learner import Learner
from shardwise.trainer.messages import StepResult, TrainerSetup

_LOOPBACK = "127.0.0.1"


class TrainerWorker:
    def __init__(self, setup: TrainerSetup) -> None:
        self._setup = setup
        self._device = device.select(setup.device)
        self._store = open_store(_LOOPBACK, 0, host=True, timeout=setup.timeout) if setup.rank == 0 else None
        self._learner: Learner | None = None
        self._publisher: Publisher | None = None
        self._staged_bytes = 0
        self._saving: PendingSave | None = None

    @property
    def learner(self) -> Learner:
        assert self._learner
        return self._learner

    def store_port(self) -> int:
        assert self._store
        return self._store.port

    def build(self, store_port: int) -> None:
        setup = self._setup
        dist.init_process_group(
            device.collective_backend(self._device),
            store=self._store or open_store(_LOOPBACK, store_port, host=False, timeout=setup.timeout),
            rank=setup.rank,
            world_size=setup.trainer.ranks,
            timeout=timedelta(seconds=setup.timeout),
        )
        self._learner = Learner(setup)

    def load(self) -> None:
        load(self.learner.model, self._setup.model_folder, budget=self._setup.budget)

    def restore(self, path: str) -> dict[str, Any] | str:
        """The checkpoint's `extra`, or what is wrong with it: then another may be tried."""
        try:
            extra = restore(path, **self._checkpoint_arguments())
        except CheckpointError as error:
            return str(error)
        compute_buffers(self.learner.model)
        return extra

    def save(self, path: str, extra: dict[str, Any], background: bool) -> None:
        self._saving = save(path, extra=extra, background=background, **self._checkpoint_arguments())

    def finish_saving(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.wait()

    def publish(self, address: str, mode: Mode) -> str:
        """Rank 0 is given port 0, and answers with the address for everyone else."""
        dtype, parameters = self.learner.compute_dtype, dict(self.learner.model.named_parameters())
        staged = dict.fromkeys(plain_names(parameters).values(), dtype)  # buffers stay exact
        self._publisher = Publisher(self.learner.model, address, mode=mode, dtype=staged, timeout=self._setup.timeout)
        if mode == "staged":
            self._staged_bytes = (
                SLOTS[mode] * dtype.itemsize * sum(each.numel() for each in _shards(parameters.values()))
            )
        return self._publisher.address

    def push(self, version: int) -> None:
        assert self._publisher
        self._publisher.push(version)
        for shard in _shards(self.learner.parameters):
            disk.release(shard)

    def step(self, updates: list[Update], sampling: Sampling, lr: float) -> StepResult:
        if self._saving and self._saving.done():
            self.finish_saving()
        if self._publisher:
            self._publisher.reclaim()
        return self.learner.step(updates, sampling, lr)

    def memory_holders(self) -> list[Holder]:
        if self._learner is None:
            return []
        learner, offload = self._learner, self._setup.trainer.offload
        masters, reference = (
            _shards(learner.parameters),
            _shards(learner.reference.parameters() if learner.reference else ()),
        )
        buffers = [buffer for each in learner.optimizer.buffers for buffer in each.values()]

        def holder(what: str, tier: str, tensors: Iterable[torch.Tensor], remedy: str) -> Holder:
            return Holder(what, self._device.type if tier == "none" else tier, sum(t.nbytes for t in tensors), remedy)

        gradient_tier = "none" if offload.params == "none" else "host"
        return [
            holder("master weights", offload.params, masters, "trainer.offload.params, more trainer.ranks"),
            holder("gradients, during a step", gradient_tier, masters, "more trainer.ranks"),
            holder("moments", "none", learner.optimizer.moments(offloaded=False), "trainer.offload.optimizer"),
            holder(
                "offloaded moments", offload.optimizer, learner.optimizer.moments(offloaded=True), "more trainer.ranks"
            ),
            holder("reference model", offload.reference, reference, "trainer.offload.reference, algorithm.kl_coef=0"),
            holder("streaming buffers", "none", buffers, "trainer.offload.budget"),
            Holder("staged weights", "host", self._staged_bytes, "sync.mode=direct"),
        ]

    memory_remainder = (
        "activations and logits",
        "trainer.micro_batch_tokens, trainer.gradient_checkpointing, trainer.offload.activations",
    )

    def _checkpoint_arguments(self) -> dict[str, Any]:
        learner, setup = self.learner, self._setup
        return {
            "model": learner.model,
            "optimizer": learner.optimizer,
            "budget": setup.budget,
            "timeout": setup.timeout,
        }


def _shards(parameters: Iterable[Any]) -> list[torch.Tensor]:
    """In the middle of a forward pass FSDP2 has put whole tensors in place of some."""
    return [getattr(parameter, "_local_tensor", parameter) for parameter in parameters]
