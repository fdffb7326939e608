"""One trainer rank, as the driver sees it."""

import logging
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
import torch.distributed as dist

from shardwise.base import memory
from shardwise.base.memory import MemoryUse
from shardwise.errors import DamagedCheckpointError
from shardwise.rl.model.parking import Parking
from shardwise.rl.records.rollout import Sampling
from shardwise.rl.trainer.batching import Update
from shardwise.rl.trainer.fsdp.learner import Learner
from shardwise.rl.trainer.messages import DeviceFacts, StepResult, TrainerSetup
from shardwise.weights import device, disk
from shardwise.weights.checkpoint import adapter
from shardwise.weights.checkpoint.background import PendingSave
from shardwise.weights.checkpoint.restore import restore
from shardwise.weights.checkpoint.save import save
from shardwise.weights.distributed import host_store, join_store
from shardwise.weights.sync.messages import SLOTS, Mode
from shardwise.weights.sync.publisher import Publisher
from shardwise.weights.sync.staging import ComputedIn, Slots
from shardwise.weights.transport import address as addresses

Part = Literal["optimizer", "params"]

log = logging.getLogger(__name__)


class TrainerWorker:
    def __init__(self, setup: TrainerSetup) -> None:
        if setup.deterministic:
            device.make_deterministic()
        self._setup, self._device, self._ip = setup, device.select(setup.device), addresses.own_ip()
        self._hosted = host_store(self._ip, setup.timeout) if setup.rank == 0 else None
        self._learner: Learner | None = None
        self._publisher: Publisher | None = None
        self._staged_bytes, self._staged_on = 0, "host"
        self._saving: PendingSave | None = None
        tier = setup.trainer.offload.parked or ("disk" if self._device == device.HOST else "host")
        self._parking = {part: Parking(tier, Path(setup.offload_folder)) for part in ("optimizer", "params")}

    @property
    def learner(self) -> Learner:
        assert self._learner
        return self._learner

    def device_facts(self) -> DeviceFacts:
        on = self._device
        dtype = device.dtype_name(device.compute_dtype(self._setup.model.dtype, on))
        return DeviceFacts(on.type, device.name_of(on), dtype, device.free_bytes(on), device.reachable_from(on))

    def store_address(self) -> str:
        assert self._hosted
        return self._hosted[1]

    def build(self, store_address: str) -> None:
        setup = self._setup
        dist.init_process_group(
            device.collective_backend(self._device),
            store=self._hosted[0] if self._hosted else join_store(store_address, setup.timeout),
            rank=setup.rank,
            world_size=setup.trainer.ranks,
            timeout=timedelta(seconds=setup.timeout),
        )
        self._learner = Learner(setup)

    def load(self) -> None:
        self.learner.policy.load()

    def restore(self, path: str) -> dict[str, Any] | str:
        """The checkpoint's `extra`, or how it is damaged: then another may be tried."""
        try:
            return restore(path, **self._checkpoint_arguments())
        except DamagedCheckpointError as error:
            return str(error)

    def start(self) -> bool:
        """Once it has weights. Returns whether it takes packed micro-batches."""
        self.learner.policy.start()
        if (obstacle := self.learner.policy.forward.obstacle) and self._setup.model.packing:
            log.info("this model takes the plain path, with padded rows and no shared prompts: %s", obstacle)
        return obstacle is None

    def save(self, path: str, extra: dict[str, Any], background: bool, base: str) -> None:
        if adapters := self.learner.policy.adapters:
            extra[adapter.EXTRA_KEY] = {**msgspec.to_builtins(adapters.facts), "base": base}
        self._saving = save(path, extra=extra, background=background, **self._checkpoint_arguments())

    def finish_saving(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.wait()

    def publish(self, address: str | None, mode: Mode, slots: Slots) -> str:
        """Rank 0 is given no address, and answers with the one for everyone else."""
        policy = self.learner.policy
        dtype, parameters = policy.compute_dtype, dict(policy.trained.named_parameters())
        self._publisher = Publisher(
            policy.trained,
            address or addresses.join(self._ip, 0),
            mode=mode,
            dtype=ComputedIn(policy.staged_dtypes()),  # buffers stay exact
            timeout=self._setup.timeout,
            slots=slots,
            budget=self._setup.budget,
        )
        self._staged_on = self._device.type if slots == "device" else "host"
        if mode == "staged":
            elements = sum(each.numel() for each in _shards(parameters.values()))
            self._staged_bytes = SLOTS[mode] * dtype.itemsize * elements
        return self._publisher.address

    def unpublish(self) -> None:
        publisher, self._publisher = self._publisher, None
        if publisher:
            publisher.close()

    def push(self, version: int) -> int:
        """Returns by how much memory rose meanwhile."""
        assert self._publisher
        with memory.rise() as risen:
            self._publisher.push(version)
        for shard in _shards(self.learner.policy.parameters):
            disk.release(shard)
        return risen()

    def step(self, updates: list[Update], sampling: Sampling, lr: float) -> StepResult:
        if self._saving and self._saving.done():
            self.finish_saving()
        if self._publisher:
            self._publisher.reclaim()
        return self.learner.step(updates, sampling, lr)

    def park(self, part: Part) -> None:
        """What an offload keeps off the device anyway stays where it is."""
        policy, offload = self.learner.policy, self._setup.trainer.offload
        self.learner.optimizer.zero_grad()
        if part == "optimizer":
            tensors = self.learner.optimizer.moments(offloaded=False)
        else:
            models = ((policy.model, offload.params), (policy.reference, offload.reference))
            tensors = _shards(p for model, tier in models if model and tier == "none" for p in model.parameters())
        self._parking[part].park(tensors)
        device.return_freed_memory()

    def unpark(self, part: Part) -> None:
        self._parking[part].unpark()

    def compute_dtype(self) -> str:
        return device.dtype_name(self.learner.policy.compute_dtype)

    def sketch_gradient(self, update: Update, sampling: Sampling) -> list[float]:
        return self.learner.sketch_gradient(update, sampling)

    def sketch_weights(self) -> list[float]:
        policy = self.learner.policy
        return policy.totals([each.sum(dtype=torch.float64) for each in _shards(policy.parameters)]).tolist()

    def memory_holders(self) -> list[MemoryUse]:
        if self._learner is None:
            return []
        policy, optimizer, offload = self._learner.policy, self._learner.optimizer, self._setup.trainer.offload
        weights, trained = _shards(policy.model.parameters()), _shards(policy.parameters)
        reference = _shards(policy.reference.parameters() if policy.reference else ())
        buffers = [buffer for each in optimizer.buffers for buffer in each.values()]

        def holder(what: str, tier: str, tensors: Iterable[torch.Tensor], remedy: str) -> MemoryUse:
            return MemoryUse(
                what, self._device.type if tier == "none" else tier, sum(t.nbytes for t in tensors), remedy
            )

        gradient_tier = "none" if offload.params == "none" else "host"
        return [
            holder("master weights", offload.params, weights, "trainer.offload.params, more trainer.ranks"),
            holder("gradients, during a step", gradient_tier, trained, "more trainer.ranks"),
            holder("moments", "none", optimizer.moments(offloaded=False), "trainer.offload.optimizer"),
            holder("offloaded moments", offload.optimizer, optimizer.moments(offloaded=True), "more trainer.ranks"),
            holder("reference model", offload.reference, reference, "trainer.offload.reference, algorithm.kl_coef=0"),
            holder("streaming buffers", "none", buffers, "trainer.offload.budget"),
            MemoryUse("staged weights", self._staged_on, self._staged_bytes, "sync.slots, sync.mode=direct"),
        ]

    memory_remainder = (
        "activations and logits",
        "trainer.micro_batch_tokens, trainer.gradient_checkpointing, trainer.offload.activations",
    )

    def _checkpoint_arguments(self) -> dict[str, Any]:
        learner, setup = self.learner, self._setup
        return {
            "model": learner.policy.trained,
            "optimizer": learner.optimizer,
            "budget": setup.budget,
            "timeout": setup.timeout,
        }


def _shards(parameters: Iterable[Any]) -> list[torch.Tensor]:
    """In the middle of a forward pass FSDP2 has put whole tensors in place of some."""
    return [getattr(parameter, "_local_tensor", parameter).detach() for parameter in parameters]
