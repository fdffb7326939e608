from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Concatenate

from msgspec.structs import replace

from shardwise.rl.records.rollout import Sample
from shardwise.rl.trainer.batching import Update, plan_updates
from shardwise.rl.trainer.messages import DeviceFacts, StepResult, TrainerSetup
from shardwise.rl.trainer.settings import DEFAULT_MICRO_BATCH_TOKENS
from shardwise.rl.trainer.worker import Part, TrainerWorker
from shardwise.rl.workers.placement import Placement
from shardwise.rl.workers.remote import Arguments, Remote, Result, Spec
from shardwise.rl.workers.workers import Workers
from shardwise.weights.sync.staging import Slots

# Whoever offloads to disk is short of host memory, and glibc would keep much of what is saved as free heap.
_RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(256 << 10)}

Groups = Sequence[Sequence[Sample]]


class Trainer:
    def __init__(self, workers: Workers, setup: TrainerSetup, placement: Placement, *, beside_generator: bool) -> None:
        """`beside_generator` says that both work at the same time, and so share the host's cores."""
        self._workers, self._setup, offload = workers, setup, setup.trainer.offload
        self.slots: Slots = "host"  # of the next publisher
        self._packs = False
        self._address: str | None = None
        self._ranks: list[Remote[TrainerWorker]] = []
        environment = _RETURN_FREED_MEMORY if "disk" in (offload.optimizer, offload.params, offload.reference) else {}
        for rank, seat in enumerate(placement.trainer):
            sharing = placement.sharing(seat.host, placement.trainer, at_once=beside_generator)
            own = dict(environment)
            if placement.trainer.count(seat) > 1:
                # NCCL refuses two ranks on one GPU, unless their hosts seem to differ.
                own["NCCL_HOSTID"] = f"shardwise-rank-{rank}"
            spec = Spec(f"trainer rank {rank}", None, own, seat.host, sharing, vital=True)
            self._ranks.append(workers.start(spec, TrainerWorker, replace(setup, rank=rank, device=seat.devices[0])))
        self._started = [rank.started for rank in self._ranks]

    def device_facts(self) -> list[DeviceFacts]:
        """Of each rank, as it found its device when it started."""
        self._workers.collect(self._started)
        return self._on_all(TrainerWorker.device_facts)

    def build(self) -> None:
        self._workers.collect(self._started)
        self._on_all(TrainerWorker.build, self._workers.collect([self._ranks[0].call(TrainerWorker.store_address)])[0])

    def load(self) -> None:
        self._on_all(TrainerWorker.load)
        self._start()

    def restore(self, path: Path) -> dict[str, Any] | str:
        """The checkpoint's `extra`, or what is wrong with it."""
        outcome: dict[str, Any] | str = self._on_all(TrainerWorker.restore, str(path))[0]
        if not isinstance(outcome, str):
            self._start()
        return outcome

    def save(self, path: Path, extra: dict[str, Any], *, background: bool) -> None:
        self._on_all(TrainerWorker.save, str(path), extra, background, self._setup.base)

    def finish_saving(self) -> None:
        self._on_all(TrainerWorker.finish_saving)

    @property
    def address(self) -> str:
        """Of its publisher, which is made when it is first needed."""
        if self._address is None:
            first, *others = self._ranks
            options = self._setup.sync.mode, self.slots
            (address,) = self._workers.collect([first.call(TrainerWorker.publish, None, *options)])
            self._workers.collect([rank.call(TrainerWorker.publish, address, *options) for rank in others])
            self._address = str(address)
        return self._address

    def unpublish(self) -> None:
        self._address = None
        self._on_all(TrainerWorker.unpublish)

    def push(self, version: int) -> int:
        """Returns by how much a rank's memory rose."""
        assert self.address
        return int(max(self._on_all(TrainerWorker.push, version)))

    def step(self, groups: Groups, images: Mapping[str, bytes], lr: float) -> StepResult:
        plans, sampling = self._plan(groups, images), groups[0][0].rollout.sampling
        calls = [
            rank.call(TrainerWorker.step, each, sampling, lr) for rank, each in zip(self._ranks, plans, strict=True)
        ]
        result: StepResult = self._workers.collect(calls)[0]
        return result

    def park(self, part: Part) -> None:
        self._on_all(TrainerWorker.park, part)

    def unpark(self, part: Part) -> None:
        self._on_all(TrainerWorker.unpark, part)

    def sketch_gradient(self, groups: Groups, images: Mapping[str, bytes]) -> list[float]:
        plans, sampling = self._plan(groups, images), groups[0][0].rollout.sampling
        calls = [
            rank.call(TrainerWorker.sketch_gradient, updates[0], sampling)
            for rank, updates in zip(self._ranks, plans, strict=True)
        ]
        return list(self._workers.collect(calls)[0])

    def compute_dtype(self) -> str:
        return str(self._on_all(TrainerWorker.compute_dtype)[0])

    def sketch_weights(self) -> list[float]:
        return list(self._on_all(TrainerWorker.sketch_weights)[0])

    def snapshot_memory(self) -> list[str]:
        return self._workers.snapshot_memory(self._ranks)

    def _start(self) -> None:
        self._packs = self._on_all(TrainerWorker.start)[0]

    def _plan(self, groups: Groups, images: Mapping[str, bytes]) -> list[list[Update]]:
        """For each rank. Those that split a layer between them get the same samples."""
        settings = self._setup.trainer
        tokens = settings.micro_batch_tokens or DEFAULT_MICRO_BATCH_TOKENS
        plans = plan_updates(
            groups, images, self._setup.algorithm, settings.ranks // settings.tp, tokens, packed=self._packs
        )
        return [plans[rank // settings.tp] for rank in range(settings.ranks)]

    def _on_all(
        self,
        method: Callable[Concatenate[TrainerWorker, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> list[Result]:
        return self._workers.collect([rank.call(method, *arguments, **keywords) for rank in self._ranks])
