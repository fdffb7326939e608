"""One trainer rank, as the driver sees it."""

import logging
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
import torch.distributed as dist

from shardwise.base import memory, plugins, portable
from shardwise.base.memory import MemoryUse
from shardwise.errors import InputError
from shardwise.rl.algorithms.objective import Objective
from shardwise.rl.model.parking import Parking
from shardwise.rl.trainer import roles
from shardwise.rl.trainer.backend import Backend, BatchOutcome, Learner, on_the_host
from shardwise.rl.trainer.fsdp.backend import TrainedBackend, load_frozen
from shardwise.rl.trainer.fsdp.classifier import ClassifierBackend
from shardwise.rl.trainer.fsdp.critic import CriticModel
from shardwise.rl.trainer.megatron.start import start_megatron
from shardwise.rl.trainer.messages import BatchResult, DeviceFacts, Duty, MicroBatch, TrainerSetup
from shardwise.rl.trainer.roles import CRITIC, POLICY, REFERENCE, REWARD, TEACHER
from shardwise.rl.trainer.settings import Tier
from shardwise.weights import device, disk
from shardwise.weights.checkpoint import adapter, values
from shardwise.weights.checkpoint.background import PendingSave
from shardwise.weights.checkpoint.restore import restore
from shardwise.weights.checkpoint.save import ToSave, save_in_order
from shardwise.weights.distributed import host_store, join_store
from shardwise.weights.sync.messages import SLOTS, Mode
from shardwise.weights.sync.publisher import Publisher
from shardwise.weights.sync.staging import ComputedIn, Slots
from shardwise.weights.transport import address as addresses

Part = Literal["optimizer", "params"]

_OF_FROZEN_MODELS = {  # by role, its name in the account of memory, and what lessens that
    REFERENCE: ("reference model", "trainer.offload.reference, algorithm.kl_coef=0"),
    TEACHER: ("teacher", "trainer.offload.teacher, more trainer.ranks"),
    REWARD: ("reward model", "trainer.offload.reward_model, more trainer.ranks"),
}

log = logging.getLogger(__name__)


class TrainerWorker:
    """It holds a back end for each model, by name. A pass is `begin_pass`, calls with micro-batches, and `end_pass`."""

    def __init__(self, setup: TrainerSetup) -> None:
        if setup.deterministic:
            device.make_deterministic()
        self._setup, self._device, self._ip = setup, device.select(setup.device), addresses.own_ip()
        self._hosted = host_store(self._ip, setup.timeout) if setup.rank == 0 else None
        if setup.passed_loss:
            plugins.passed_from_python[setup.algorithm.loss] = portable.rebuild(setup.passed_loss)
        self._learners: dict[str, Learner] = {}
        self._frozen: dict[str, Backend] = {}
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
        return self._learners[POLICY]

    def device_facts(self) -> DeviceFacts:
        on = self._device
        dtype = device.dtype_name(device.compute_dtype(self._setup.model.dtype, on))
        return DeviceFacts(on.type, device.name_of(on), dtype, device.free_bytes(on), device.reachable_from(on))

    def store_address(self) -> str:
        assert self._hosted
        return self._hosted[1]

    def build(self, store_address: str, policy: bool) -> None:
        """Join the other ranks. With `policy`, also give that its shards, which are still empty."""
        setup = self._setup
        dist.init_process_group(
            device.collective_backend(self._device),
            store=self._hosted[0] if self._hosted else join_store(store_address, setup.timeout),
            rank=setup.rank,
            world_size=setup.trainer.ranks,
            timeout=timedelta(seconds=setup.timeout),
        )
        if policy:
            on_megatron = setup.trainer.backend == "megatron"
            self._learners[POLICY] = start_megatron(setup) if on_megatron else TrainedBackend(setup)

    def load(self) -> None:
        self.policy.load()

    def restore(self, model: str, path: str) -> Any:
        """Fill a trained model and its optimizer. Returns the checkpoint's `extra`, encoded."""
        learner = self._learners.get(model) or self._build_critic()
        learner.drop_gradient()
        state: Any = learner.state()
        limits: dict[str, Any] = {"budget": self._setup.budget, "timeout": self._setup.timeout}
        extra = restore(path, model=state, optimizer=learner.optimizer, check_first=False, **limits)
        self._learners[model] = learner
        if learner.adapter_facts:
            extra.pop(adapter.EXTRA_KEY, None)
        return values.encode(extra, "extra")

    def start(self, model: str) -> Duty:
        """Make a model ready to run, once the policy has its weights. One that it lacks is loaded first."""
        if model not in roles.TRAINED:
            self._frozen[model] = self._load_frozen(model)
        elif model not in self._learners:
            critic = self._build_critic()
            critic.load()
            self._learners[model] = critic
        duty = self._backend(model).start()
        if model == POLICY and self._setup.model.packing and (obstacle := duty.limits.obstacle):
            log.info("this model takes the plain path, with padded rows and no shared prompts: %s", obstacle)
        return duty

    def forget_critic(self) -> None:
        self._learners.pop(CRITIC, None)

    def save(self, checkpoints: list[tuple[str, str, Any]], background: bool) -> None:
        """Each is a trained model, its path and its encoded `extra`. They become durable in this order."""
        setup, wanted = self._setup, []
        for model, path, encoded_extra in checkpoints:
            learner, extra = self._learners[model], values.decode(encoded_extra)
            if facts := learner.adapter_facts:
                extra[adapter.EXTRA_KEY] = {**msgspec.to_builtins(facts), "base": setup.base}
            state: Any = learner.state()
            wanted.append(ToSave(path, state, learner.optimizer, extra=extra))
        self._saving = save_in_order(wanted, budget=setup.budget, background=background, timeout=setup.timeout)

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

    def count_image_tokens(self, model: str, image: bytes, where: str) -> int:
        counter: Any = self.policy if model == REFERENCE else self._backend(model)
        try:
            return int(counter.count_image_tokens(image))
        except (ValueError, OSError) as error:
            raise InputError(f"{where}: cannot use its image: {error}") from None

    def begin_pass(self, loss: str | None) -> None:
        """Load the loss, if this is its first use."""
        device.keep_freed_memory(self._device)  # not sooner: what loading frees is of no use to a pass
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
        if self._publisher and model == POLICY:
            self._publisher.reclaim()
        return self._backend(model).optim_step(lr)

    def drop_gradient(self, model: str) -> None:
        self._learners[model].drop_gradient()

    def park(self, part: Part, policy: bool) -> None:
        """Take a part off the device. What an offload keeps off it anyway stays where it is."""
        models = [model for model in (*self._learners, *self._frozen) if policy or model != POLICY]
        held = {model: self._backend(model).holdings() for model in models}
        on_device = [each for model, each in held.items() if self._tier_of(model) == "none"]
        if part == "optimizer":
            self._parking[part].park([moment for each in held.values() for moment in each.moments])
            self._parking["gradient"].park([gradient for each in on_device for gradient in each.gradients])
        else:
            self._parking[part].park([weight for each in on_device for weight in each.weights])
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
        holders = [use for model in self._learners for use in self._memory_of_learner(model)]
        for model, backend in self._frozen.items():
            what, remedy = _OF_FROZEN_MODELS[roles.role_of(model)]
            holders.append(self._memory_use(what, self._tier_of(model), backend.holdings().weights, remedy))
        staged = MemoryUse("staged weights", self._staged_on, self._staged_bytes, "sync.slots, sync.mode=direct")
        return [*holders, staged] if holders else []

    memory_remainder = (
        "activations and logits",
        "trainer.micro_batch_tokens, trainer.gradient_checkpointing, trainer.offload.activations",
    )

    def _backend(self, model: str) -> Backend:
        return self._learners.get(model) or self._frozen[model]

    def _build_critic(self) -> Learner:
        return TrainedBackend(roles.setup_for(self._setup, CRITIC), CriticModel)

    def _load_frozen(self, model: str) -> Backend:
        if model == REFERENCE:
            return self.policy.load_reference()
        setup = roles.setup_for(self._setup, model)
        return load_frozen(setup) if model == TEACHER else ClassifierBackend(setup)

    def _tier_of(self, model: str) -> Tier:
        """Where its weights rest."""
        offload = roles.setup_for(self._setup, model).trainer.offload
        return offload.params if model in self._learners else offload.reference

    def _memory_of_learner(self, model: str) -> list[MemoryUse]:
        held, offload = self._learners[model].holdings(), self._setup.trainer.offload
        gradient_tier = "none" if offload.params == "none" else "host"
        parts = [
            ("master weights", offload.params, held.weights, "trainer.offload.params, more trainer.ranks"),
            ("gradients, during a step", gradient_tier, held.trained, "more trainer.ranks"),
            ("moments", "none", held.moments, "trainer.offload.optimizer"),
            ("offloaded moments", offload.optimizer, held.offloaded_moments, "more trainer.ranks"),
            ("streaming buffers", "none", held.buffers, "trainer.offload.budget"),
        ]
        whose = "" if model == POLICY else f"{model}'s "
        return [self._memory_use(whose + what, tier, tensors, remedy) for what, tier, tensors, remedy in parts]

    def _memory_use(self, what: str, tier: str, tensors: Iterable[torch.Tensor], remedy: str) -> MemoryUse:
        place = self._device.type if tier == "none" else tier
        return MemoryUse(what, place, sum(tensor.nbytes for tensor in tensors), remedy)
