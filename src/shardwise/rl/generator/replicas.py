from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from shardwise.base.sizes import parse_budget
from shardwise.config.sections import Config
from shardwise.rl.generator.engine import Finished
from shardwise.rl.generator.settings import GeneratorSetup, Pulled
from shardwise.rl.records.rollout import Request, Sampling
from shardwise.rl.workers.placement import Placement
from shardwise.rl.workers.workers import Pending, Spec, Worker, Workers
from shardwise.run.footprint.memory import Arrangement


class Generator:
    def __init__(
        self,
        workers: Workers,
        config: Config,
        model_folder: Path,
        placement: Placement,
        longest: int,
        *,
        arrangement: Arrangement | None = None,
        from_files: bool = False,
    ) -> None:
        """With no `arrangement`, it has its devices to itself."""
        self._workers, self._config, self._placement = workers, config, placement
        arrangement = arrangement or Arrangement(parks=False)
        self._setup = GeneratorSetup(
            model=replace(config.model, path=str(model_folder)),
            generator=config.generator,
            lora=config.lora,
            name="",
            devices=[],
            budget=parse_budget(config.sync.budget),
            longest=longest,
            sleeps=arrangement.parks,
            from_files=from_files,
            transport=config.sync.transport,
            deterministic=config.run.deterministic,
            memory=arrangement.generator_memory,
        )
        self._started = list(map(self._start, range(len(placement.generator))))

    @property
    def replicas(self) -> list[Worker]:
        return [call.worker for call in self._started]

    def wait_until_started(self) -> None:
        self._workers.collect(self._started)

    def replace(self, lost: Worker) -> None:
        at = self.replicas.index(lost)
        self._workers.stop(lost)
        self._started[at] = self._start(at)

    def stop(self) -> None:
        """Later calls then do nothing."""
        replicas, self._started = self.replicas, []
        for replica in replicas:
            self._workers.stop(replica)

    def pull(self, address: str, version: int) -> Pulled:
        return Pulled.together(self.on_all("pull", address, version, self._config.launch.timeout, returns=Pulled))

    def on_all(self, method: str, *arguments: object, returns: Any = None) -> list[Any]:
        self.wait_until_started()
        return self._workers.collect([replica.call(method, *arguments, returns=returns) for replica in self.replicas])

    def snapshot_memory(self) -> list[str]:
        return self._workers.snapshot_memory(self.replicas)

    def generation(self, requests: list[Request], sampling: Sampling) -> "Generation":
        return Generation(self._workers, self, requests, sampling)

    def _start(self, at: int) -> Pending:
        seat, placement = self._placement.generator[at], self._placement
        sharing = placement.sharing(seat.host, placement.generator, at_once=bool(self._config.rollout.ahead))
        entry, setup = (
            "shardwise.rl.generator.worker:GeneratorWorker",
            replace(self._setup, name=f"generator {at}", devices=seat.devices),
        )
        return self._workers.start(
            Spec(setup.name, entry, self._config.generator.python, {}, seat.host, sharing), setup
        )


class Generation:
    """Some requests, shared out over the replicas."""

    def __init__(self, workers: Workers, generator: Generator, requests: list[Request], sampling: Sampling) -> None:
        self._workers, self._generator, self._requests, self._sampling = workers, generator, requests, sampling
        self._calls: dict[int, Pending] = {}
        self._finished: set[int] = set()

    def finished(self, version: int) -> Iterator[Finished]:
        """Each request once, as it ends. After a loss it can be called again, and goes on.

        A new replica is given all of its predecessor's share, as another batch would round differently.
        """
        replicas = self._generator.replicas
        for at, replica in enumerate(replicas):
            if at not in self._calls or self._calls[at].worker is not replica:
                share = self._requests[at :: len(replicas)]
                self._calls[at] = replica.call("generate", share, self._sampling, version, returns=Finished)
        for call, (place, rollouts) in self._workers.stream(list(self._calls.values())):
            if (number := place * len(replicas) + replicas.index(call.worker)) not in self._finished:
                self._finished.add(number)
                yield number, rollouts
