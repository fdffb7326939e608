from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from shardwise.base.sizes import parse_budget
from shardwise.config.sections import Config
from shardwise.rl.records.rollout import Sample
from shardwise.rl.trainer.batching import Update, plan_updates
from shardwise.rl.trainer.messages import DeviceFacts, StepResult, TrainerSetup
from shardwise.rl.trainer.settings import DEFAULT_MICRO_BATCH_TOKENS
from shardwise.rl.workers.placement import Placement
from shardwise.rl.workers.workers import Spec, Workers
from shardwise.weights.sync.staging import Slots

# Whoever offloads to disk is short of host memory, and glibc would keep much of what is saved as free heap.
_RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(256 << 10)}

Groups = Sequence[Sequence[Sample]]


class Trainer:
    def __init__(self, workers: Workers, config: Config, model_folder: Path, placement: Placement) -> None:
        self._workers, self._config, offload = workers, config, config.trainer.offload
        self.slots: Slots = "host"  # of the next publisher
        self._packs = False
        self._address: str | None = None
        algorithm = config.algorithm
        if algorithm.importance is None and config.rollout.ahead:
            algorithm = replace(algorithm, importance="token")
        setup = TrainerSetup(
            model=replace(config.model, path=str(model_folder)),
            trainer=config.trainer,
            optim=config.optim,
            algorithm=algorithm,
            lora=config.lora,
            offload_folder=offload.dir or config.run.dir,
            budget=parse_budget(config.sync.budget),
            seed=config.run.seed,
            timeout=config.launch.timeout,
            deterministic=config.run.deterministic,
        )
        entry, self._started = "shardwise.rl.trainer.worker:TrainerWorker", []
        environment = _RETURN_FREED_MEMORY if "disk" in (offload.optimizer, offload.params, offload.reference) else {}
        for rank, seat in enumerate(placement.trainer):
            sharing = placement.sharing(seat.host, placement.trainer, at_once=bool(config.rollout.ahead))
            own = dict(environment)
            if placement.trainer.count(seat) > 1:
                # NCCL refuses two ranks on one GPU, unless their hosts seem to differ.
                own["NCCL_HOSTID"] = f"shardwise-rank-{rank}"
            spec = Spec(f"trainer rank {rank}", entry, None, own, seat.host, sharing, vital=True)
            self._started.append(workers.start(spec, replace(setup, rank=rank, device=seat.devices[0])))
        self._ranks = [call.worker for call in self._started]

    def device_facts(self) -> list[DeviceFacts]:
        """Of each rank, as it found its device when it started."""
        self._workers.collect(self._started)
        return self._on_all("device_facts", returns=DeviceFacts)

    def build(self) -> None:
        self._workers.collect(self._started)
        self._on_all("build", self._workers.collect([self._ranks[0].call("store_address", returns=str)])[0])

    def load(self) -> None:
        self._on_all("load")
        self._start()

    def restore(self, path: Path) -> dict[str, Any] | str:
        """The checkpoint's `extra`, or what is wrong with it."""
        outcome: dict[str, Any] | str = self._on_all("restore", str(path), returns=dict[str, Any] | str)[0]
        if not isinstance(outcome, str):
            self._start()
        return outcome

    def save(self, path: Path, extra: dict[str, Any], *, background: bool) -> None:
        self._on_all("save", str(path), extra, background, self._config.model.path)

    def finish_saving(self) -> None:
        self._on_all("finish_saving")

    @property
    def address(self) -> str:
        """Of its publisher, which is made when it is first needed."""
        if self._address is None:
            first, *others = self._ranks
            options = self._config.sync.mode, self.slots
            (address,) = self._workers.collect([first.call("publish", None, *options, returns=str)])
            self._workers.collect([rank.call("publish", address, *options, returns=str) for rank in others])
            self._address = str(address)
        return self._address

    def unpublish(self) -> None:
        self._address = None
        self._on_all("unpublish")

    def push(self, version: int) -> int:
        """Returns by how much a rank's memory rose."""
        assert self.address
        return int(max(self._on_all("push", version, returns=int)))

    def step(self, groups: Groups, images: Mapping[str, bytes], lr: float) -> StepResult:
        plans, sampling = self._plan(groups, images), groups[0][0].rollout.sampling
        calls = [
            rank.call("step", each, sampling, lr, returns=StepResult)
            for rank, each in zip(self._ranks, plans, strict=True)
        ]
        result: StepResult = self._workers.collect(calls)[0]
        return result

    def park(self, part: str) -> None:
        self._on_all("park", part)

    def unpark(self, part: str) -> None:
        self._on_all("unpark", part)

    def sketch_gradient(self, groups: Groups, images: Mapping[str, bytes]) -> list[float]:
        plans, sampling = self._plan(groups, images), groups[0][0].rollout.sampling
        calls = [
            rank.call("sketch_gradient", updates[0], sampling, returns=list[float])
            for rank, updates in zip(self._ranks, plans, strict=True)
        ]
        return list(self._workers.collect(calls)[0])

    def compute_dtype(self) -> str:
        return str(self._on_all("compute_dtype", returns=str)[0])

    def sketch_weights(self) -> list[float]:
        return list(self._on_all("sketch_weights", returns=list[float])[0])

    def snapshot_memory(self) -> list[str]:
        return self._workers.snapshot_memory(self._ranks)

    def _start(self) -> None:
        self._packs = self._on_all("start", returns=bool)[0]

    def _plan(self, groups: Groups, images: Mapping[str, bytes]) -> list[list[Update]]:
        """For each rank. Those that split a layer between them get the same samples."""
        settings = self._config.trainer
        tokens = settings.micro_batch_tokens or DEFAULT_MICRO_BATCH_TOKENS
        plans = plan_updates(
            groups, images, self._config.algorithm, settings.ranks // settings.tp, tokens, packed=self._packs
        )
        return [plans[rank // settings.tp] for rank in range(settings.ranks)]

    def _on_all(self, method: str, *arguments: object, returns: Any = None) -> list[Any]:
        return self._workers.collect([rank.call(method, *arguments, returns=returns) for rank in self._ranks])
