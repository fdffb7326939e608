from collections.abc import Callable, Iterator
from typing import Concatenate

from msgspec.structs import replace

from shardwise.rl.generator.engine import Finished
from shardwise.rl.generator.settings import GeneratorSetup
from shardwise.rl.generator.worker import GeneratorWorker
from shardwise.rl.records.rollout import Request, Sampling
from shardwise.rl.workers.placement import Placement
from shardwise.rl.workers.remote import Arguments, Pending, Remote, Result, Spec
from shardwise.rl.workers.workers import Workers
from shardwise.weights.sync.connection import Pulled


class Generator:
    def __init__(
        self, workers: Workers, setup: GeneratorSetup, placement: Placement, timeout: float, *, beside_trainer: bool
    ) -> None:
        self._workers, self._setup, self._placement = workers, setup, placement
        self._timeout, self._beside_trainer = timeout, beside_trainer
        self.replicas = list(map(self._start, range(len(placement.generator))))

    def wait_until_started(self) -> None:
        self._workers.collect([replica.started for replica in self.replicas])

    def replace(self, lost: Remote[GeneratorWorker]) -> None:
        at = self.replicas.index(lost)
        self._workers.stop(lost)
        self.replicas[at] = self._start(at)

    def stop(self) -> None:
        """Later calls then do nothing."""
        replicas, self.replicas = self.replicas, []
        for replica in replicas:
            self._workers.stop(replica)

    def pull(self, address: str, version: int) -> Pulled:
        return Pulled.together(self.on_all(GeneratorWorker.pull, address, version, self._timeout))

    def on_all(
        self,
        method: Callable[Concatenate[GeneratorWorker, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> list[Result]:
        self.wait_until_started()
        return self._workers.collect([replica.call(method, *arguments, **keywords) for replica in self.replicas])

    def snapshot_memory(self) -> list[str]:
        return self._workers.snapshot_memory(self.replicas)

    def generation(self, requests: list[Request], sampling: Sampling) -> "Generation":
        return Generation(self._workers, self, requests, sampling)

    def _start(self, at: int) -> Remote[GeneratorWorker]:
        seat, placement = self._placement.generator[at], self._placement
        sharing = placement.sharing(seat.host, placement.generator, at_once=self._beside_trainer)
        setup = replace(self._setup, name=f"generator {at}", devices=seat.devices)
        spec = Spec(setup.name, setup.generator.python, {}, seat.host, sharing)
        return self._workers.start(spec, GeneratorWorker, setup)


class Generation:
    """Some requests, shared out over the replicas."""

    def __init__(self, workers: Workers, generator: Generator, requests: list[Request], sampling: Sampling) -> None:
        self._workers, self._generator, self._requests, self._sampling = workers, generator, requests, sampling
        self._calls: dict[int, Pending[Finished]] = {}
        self._finished: set[int] = set()

    def finished(self, version: int) -> Iterator[Finished]:
        """Each request once, as it ends. After a loss it can be called again, and goes on.

        A new replica is given all of its predecessor's share, as another batch would round differently.
        """
        replicas = self._generator.replicas
        for at, replica in enumerate(replicas):
            if at not in self._calls or self._calls[at].worker is not replica:
                share = self._requests[at :: len(replicas)]
                self._calls[at] = replica.stream(GeneratorWorker.generate, share, self._sampling, version)
        for call, (place, rollouts) in self._workers.stream(list(self._calls.values())):
            if (number := place * len(replicas) + replicas.index(call.worker)) not in self._finished:
                self._finished.add(number)
                yield number, rollouts
