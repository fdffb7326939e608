"""One trainer rank, as the driver sees it."""

import logging
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
import torch.distributed as dist

from shardwise.base import memory
from shardwise.base.memory import MemoryUse
from shardwise.errors import InputError
from shardwise.rl.algorithms.objective import Objective
from shardwise.rl.model.parking import Parking
from shardwise.rl.trainer.backend import POLICY, REFERENCE, Backend, BatchOutcome, Learner, on_the_host
from shardwise.rl.trainer.fsdp.backend import TrainedBackend
from shardwise.rl.trainer.messages import BatchResult, DeviceFacts, Duty, MicroBatch, TrainerSetup
from shardwise.weights import device, disk
from shardwise.weights.checkpoint import adapter, values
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
    """It holds a back end for each model, by name. A pass is `begin_pass`, calls with micro-batches, and `end_pass`."""

    def __init__(self, setup: TrainerSetup) -> None:
        if setup.deterministic:
            device.make_deterministic()
        self._setup, self._device, self._ip = setup, device.select(setup.device), addresses.own_ip()
        self._hosted = host_store(self._ip, setup.timeout) if setup.rank == 0 else None
        self._policy: Learner | None = None
        self._reference: Backend | None = None
        self._objectives: dict[str, Objective] = {}
        self._outcomes: list[BatchOutcome] = []  # of the pass under way
        self._publisher: Publisher | None = None
        self._staged_bytes, self._staged_on = 0, "host"
        self._saving: PendingSave | None = None
        tier = setup.trainer.offload.parked or ("disk" if self._device == device.HOST else "host")
        parts = ("optimizer", "gradient", "params")
        self._parking = {part: Parking(tier, Path(setup.offload_folder)) for part in parts}

    @property
    def policy(self) -> Learner:
        assert self._policy
        return self._policy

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
        self._policy = TrainedBackend(setup)

    def load(self) -> None:
        self.policy.load()

    def restore(self, path: str) -> Any:
        """Returns the checkpoint's `extra`, encoded."""
        self.policy.drop_gradient()
        extra = restore(path, check_first=False, **self._checkpoint_arguments())
        if self.policy.adapter_facts:
            extra.pop(adapter.EXTRA_KEY, None)
        return values.encode(extra, "extra")

    def start(self, model: str) -> Duty:
        """Make a model ready to run, once the policy has its weights. A frozen one is loaded first."""
        if model == REFERENCE:
            self._reference = self.policy.load_reference()
        duty = self._backend(model).start()
        if model == POLICY and self._setup.model.packing and (obstacle := duty.limits.obstacle):
            log.info("this model takes the plain path, with padded rows and no shared prompts: %s", obstacle)
        return duty

    def save(self, path: str, encoded_extra: Any, background: bool) -> None:
        extra = values.decode(encoded_extra)
        if facts := self.policy.adapter_facts:
            extra[adapter.EXTRA_KEY] = {**msgspec.to_builtins(facts), "base": self._setup.base}
        self._saving = save(path, extra=extra, background=background, **self._checkpoint_arguments())

    def finish_saving(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.wait()

    def publish(self, address: str | None, mode: Mode, slots: Slots) -> str:
        """Rank 0 is given no address, and answers with the one for everyone else."""
        policy = self.policy
        self._publisher = Publisher(
            policy.state(),
            address or self._setup.sync.url or addresses.join(self._ip, 0),
            mode=mode,
            dtype=ComputedIn(policy.staged_dtypes()),  # buffers stay exact
            timeout=self._setup.timeout,
            slots=slots,
            budget=self._setup.budget,
            delta=self._setup.sync.delta,
        )
        self._staged_on = self._device.type if slots == "device" else "host"
        if mode == "staged":
            elements = sum(each.numel() for each in policy.holdings().trained)
            self._staged_bytes = SLOTS[mode] * policy.compute_dtype.itemsize * elements
        return self._publisher.own_address

    def unpublish(self) -> None:
        publisher, self._publisher = self._publisher, None
        if publisher:
            publisher.close()

    def push(self, version: int) -> int:
        """Returns by how much memory rose meanwhile."""
        assert self._publisher
        with memory.rise() as risen:
            self._publisher.push(version)
        if self._setup.trainer.offload.params == "disk":
            for shard in self.policy.holdings().trained:
                disk.release(shard)
        return risen()

    def count_image_tokens(self, image: bytes, where: str) -> int:
        try:
            return self.policy.count_image_tokens(image)
        except (ValueError, OSError) as error:
            raise InputError(f"{where}: cannot use its image: {error}") from None

    def begin_pass(self, loss: str | None) -> None:
        """Load the loss, if this is its first use."""
        self._outcomes = []
        if loss is not None and loss not in self._objectives:
            self._objectives[loss] = Objective(loss, self._setup.algorithm)

    def forward(self, model: str, micro_batches: list[MicroBatch]) -> None:
        self._outcomes += map(BatchOutcome, self._backend(model).forward(micro_batches))

    def forward_backward(self, model: str, micro_batches: list[MicroBatch], loss: str, logprobs: bool) -> None:
        for outcome in self._backend(model).forward_backward(micro_batches, self._objectives[loss]):
            self._outcomes.append(outcome if logprobs else outcome._replace(logprobs=None))

    def end_pass(self, report: bool) -> Iterator[BatchResult]:
        """Yields what came of each micro-batch, if this rank is to report. Only now does it wait for the device."""
        outcomes, self._outcomes = self._outcomes, []
        if report:
            yield from on_the_host(outcomes)

    def optim_step(self, model: str, lr: float) -> float:
        if self._saving and self._saving.done():
            self.finish_saving()
        if self._publisher:
            self._publisher.reclaim()
        return self._backend(model).optim_step(lr)

    def drop_gradient(self) -> None:
        self.policy.drop_gradient()

    def park(self, part: Part) -> None:
        """Take a part off the device. What an offload keeps off it anyway stays where it is."""
        policy, offload = self.policy.holdings(), self._setup.trainer.offload
        if part == "optimizer":
            self._parking[part].park(policy.moments)
            if offload.params == "none":
                self._parking["gradient"].park(policy.gradients)
        else:
            tensors = list(policy.weights) if offload.params == "none" else []
            if offload.reference == "none":
                tensors += self._reference_shards()
            self._parking[part].park(tensors)
        device.return_freed_memory()

    def unpark(self, part: Part) -> None:
        self._parking[part].unpark()
        if part == "optimizer":
            self._parking["gradient"].unpark()

    def compute_dtype(self) -> str:
        return device.dtype_name(self.policy.compute_dtype)

    def sketch_gradient(self) -> list[float]:
        return self.policy.sketch_gradient()

    def sketch_weights(self) -> list[float]:
        return self.policy.sketch_weights()

    def memory_holders(self) -> list[MemoryUse]:
        if self._policy is None:
            return []
        policy, reference, offload = self._policy.holdings(), self._reference_shards(), self._setup.trainer.offload

        def holder(what: str, tier: str, tensors: Iterable[torch.Tensor], remedy: str) -> MemoryUse:
            return MemoryUse(
                what, self._device.type if tier == "none" else tier, sum(t.nbytes for t in tensors), remedy
            )

        gradient_tier = "none" if offload.params == "none" else "host"
        return [
            holder("master weights", offload.params, policy.weights, "trainer.offload.params, more trainer.ranks"),
            holder("gradients, during a step", gradient_tier, policy.trained, "more trainer.ranks"),
            holder("moments", "none", policy.moments, "trainer.offload.optimizer"),
            holder("offloaded moments", offload.optimizer, policy.offloaded_moments, "more trainer.ranks"),
            holder("reference model", offload.reference, reference, "trainer.offload.reference, algorithm.kl_coef=0"),
            holder("streaming buffers", "none", policy.buffers, "trainer.offload.budget"),
            MemoryUse("staged weights", self._staged_on, self._staged_bytes, "sync.slots, sync.mode=direct"),
        ]

    memory_remainder = (
        "activations and logits",
        "trainer.micro_batch_tokens, trainer.gradient_checkpointing, trainer.offload.activations",
    )

    def _backend(self, name: str) -> Backend:
        if name == POLICY:
            return self.policy
        assert name == REFERENCE and self._reference
        return self._reference

    def _reference_shards(self) -> list[torch.Tensor]:
        return list(self._reference.holdings().weights) if self._reference else []

    def _checkpoint_arguments(self) -> dict[str, Any]:
        return {
            "model": self.policy.state(),
            "optimizer": self.policy.optimizer,
            "budget": self._setup.budget,
            "timeout": self._setup.timeout,
        }
