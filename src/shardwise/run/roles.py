"""The trainer, the generator and the scorer, each as one object over its workers."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardwise.data.batching import plan_updates
from shardwise.data.examples import Example
from shardwise.data.rollout import Request, Rollout, Sample, Sampling
from shardwise.generator.settings import GeneratorSetup
from shardwise.run.config import Config
from shardwise.run.inputs import Inputs
from shardwise.run.launch.placement import threads_for
from shardwise.run.launch.workers import Pending, Spec, Worker, Workers
from shardwise.sizes import parse_budget
from shardwise.trainer.messages import StepResult, TrainerSetup

# Whoever offloads to disk is short of host memory, and glibc would keep much of what is saved as free heap.
_RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(256 << 10)}


class _Role:
    def __init__(self, workers: Workers, started: Sequence[tuple[Worker, Pending[None]]]) -> None:
        self._workers = workers
        self._members = [worker for worker, _ in started]
        self._constructed = [call for _, call in started]

    def wait_until_started(self) -> None:
        self._workers.collect(self._constructed)

    def _submit(self, method: str, *arguments: object, returns: Any = None) -> list[Pending[Any]]:
        return [worker.call(method, *arguments, returns=returns) for worker in self._members]

    def _on_first(self, method: str, *arguments: object, returns: Any) -> Any:
        return self._workers.collect([self._members[0].call(method, *arguments, returns=returns)])[0]

    def _on_all(self, method: str, *arguments: object, returns: Any = None) -> list[Any]:
        return self._workers.collect(self._submit(method, *arguments, returns=returns))


class Trainer(_Role):
    def __init__(self, workers: Workers, config: Config, inputs: Inputs, devices: list[int]) -> None:
        self._config, self._inputs = config, inputs
        entry, environment, started = "shardwise.trainer.worker:TrainerWorker", threads_for(len(devices)), []
        offload = config.trainer.offload
        if "disk" in (offload.optimizer, offload.params, offload.reference):
            environment |= _RETURN_FREED_MEMORY
        for rank, device in enumerate(devices):
            setup = TrainerSetup(
                model_folder=str(inputs.model_folder),
                dtype=config.model.dtype,
                trainer=config.trainer,
                optim=config.optim,
                algorithm=config.algorithm,
                offload_folder=offload.dir or config.run.dir,
                budget=parse_budget(config.sync.budget),
                rank=rank,
                device=device,
                timeout=config.launch.timeout,
            )
            started.append(workers.start(Spec(f"trainer rank {rank}", entry, None, environment), setup))
        super().__init__(workers, started)

    def build(self) -> None:
        self.wait_until_started()
        self._on_all("build", self._on_first("store_port", returns=int))

    def load(self) -> None:
        self._on_all("load")

    def restore(self, path: Path) -> dict[str, Any] | str:
        outcome: dict[str, Any] | str = self._on_all("restore", str(path), returns=dict[str, Any] | str)[0]
        return outcome

    def save(self, path: Path, extra: dict[str, Any], *, background: bool) -> None:
        self._on_all("save", str(path), extra, background)

    def finish_saving(self) -> None:
        self._on_all("finish_saving")

    def publish(self) -> str:
        mode = self._config.sync.mode
        address: str = self._on_first("publish", "127.0.0.1:0", mode, returns=str)
        self._workers.collect([worker.call("publish", address, mode, returns=str) for worker in self._members[1:]])
        return address

    def submit_push(self, version: int) -> list[Pending[Any]]:
        return self._submit("push", version)

    def step(self, groups: Sequence[Sequence[Sample]], lr: float) -> StepResult:
        algorithm, tokens = self._config.algorithm, self._inputs.micro_batch_tokens
        plans = plan_updates(
            groups, algorithm.mini_batches, len(self._members), tokens, skip_flat=not algorithm.kl_coef
        )
        sampling = groups[0][0].rollout.sampling
        calls: list[Pending[StepResult]] = [
            worker.call("step", updates, sampling, lr, returns=StepResult)
            for worker, updates in zip(self._members, plans, strict=True)
        ]
        return self._workers.collect(calls)[0]


class Generator(_Role):
    def __init__(self, workers: Workers, config: Config, inputs: Inputs, devices: list[int]) -> None:
        self._config = config
        entry, threads, started = "shardwise.generator.worker:GeneratorWorker", threads_for(len(devices)), []
        for replica, at in enumerate(devices):
            setup = GeneratorSetup(
                str(inputs.model_folder), config.model.dtype, config.generator, f"generator {replica}", at
            )
            started.append(workers.start(Spec(setup.name, entry, config.generator.python, threads), setup))
        super().__init__(workers, started)

    def subscribe(self, address: str) -> None:
        self._on_all("subscribe", address, parse_budget(self._config.sync.budget))

    def submit_pull(self, version: int) -> list[Pending[Any]]:
        return self._submit("pull", version, self._config.launch.timeout, returns=int)

    def submit(self, requests: list[Request], sampling: Sampling, version: int) -> list[Pending[list[list[Rollout]]]]:
        return [
            worker.call(
                "generate", requests[index :: len(self._members)], sampling, version, returns=list[list[Rollout]]
            )
            for index, worker in enumerate(self._members)
        ]

    def collect(self, submitted: list[Pending[list[list[Rollout]]]]) -> list[list[Rollout]]:
        """A group for each request, in their order."""
        shares = self._workers.collect(submitted)
        return [shares[index % len(shares)][index // len(shares)] for index in range(sum(map(len, shares)))]


class Scorer(_Role):
    def __init__(self, workers: Workers, config: Config) -> None:
        self._config = config
        specs = [
            Spec(f"reward worker {n}", "shardwise.rewards.worker:RewardWorker") for n in range(config.scoring.workers)
        ]
        super().__init__(workers, [workers.start(spec, config.reward) for spec in specs])

    def score(self, completions: Sequence[tuple[Example, str]]) -> list[float]:
        calls: list[Pending[float]] = [
            self._members[index % len(self._members)].call(
                "score",
                text,
                each.answer if isinstance(each.answer, str) else None,
                json.dumps(each.row, default=str),
                each.where,
                returns=float,
            )
            for index, (each, text) in enumerate(completions)
        ]
        # A worker answers in order, so each wait covers one call.
        timeout, reward = self._config.scoring.timeout, self._config.reward
        return [
            self._workers.collect([call], timeout, f"{reward} on {example.where} (scoring.timeout)")[0]
            for call, (example, _) in zip(calls, completions, strict=True)
        ]
