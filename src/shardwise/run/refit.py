"""Get each version from the trainer to the generator, whether they have their own devices or take turns on them."""

import logging
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple, TypeVar

from shardwise.config.sections import Config
from shardwise.errors import RunError
from shardwise.rl.generator.replicas import Generator
from shardwise.rl.generator.worker import GeneratorWorker
from shardwise.rl.trainer.ranks import Trainer
from shardwise.rl.workers.remote import Remote
from shardwise.rl.workers.workers import WorkerLostError
from shardwise.weights.sync.connection import Pulled

Timed = Callable[[str], AbstractContextManager[None]]
Result = TypeVar("Result")

log = logging.getLogger(__name__)


class Refit:
    """With both sides in memory: a push and a pull. A generator that runs ahead pulls when it next starts a batch."""

    def __init__(self, config: Config, trainer: Trainer, generator: Generator) -> None:
        self._config, self._trainer, self._generator = config, trainer, generator
        self._exclusive = threading.RLock()  # so that no push takes the slot of a version about to be pulled
        self._newest = self._pushed = self._held = -1
        self._losses = 0
        self.pulled, self.push_rise = Pulled(0, 0), 0

    def wait_for_generator(self) -> None:
        """Until every replica has started."""
        self._recovering(self._generator.wait_until_started)

    def publish(self, version: int) -> None:
        with self._exclusive:
            self._newest = version
            if self._config.rollout.ahead:
                self._push()
                return
        self.with_generator(lambda _: None)

    def with_generator(self, work: Callable[[int], Result]) -> Result:
        """Do `work`, given the generator's version. If a replica is lost, it is replaced and `work` is done again."""

        def attempt() -> Result:
            return work(self._to_generation())

        return self._recovering(attempt)

    def to_training(self) -> None:
        """Afterwards the trainer has all its state."""

    def note_progress(self) -> None:
        self._losses = 0

    def _to_generation(self) -> int:
        return self._sync()

    def _sync(self) -> int:
        with self._exclusive:
            self._push()
            if self._held != self._newest:
                self.pulled, self._held = self._generator.pull(self._trainer.address, self._newest), self._newest
            return self._held

    def _push(self) -> None:
        if self._pushed != self._newest:
            self.push_rise, self._pushed = self._trainer.push(self._newest), self._newest

    def _recovering(self, action: Callable[[], Result]) -> Result:
        while True:
            try:
                return action()
            except WorkerLostError as error:
                if error.worker not in self._generator.replicas:
                    raise
                if (losses := self._losses + 1) > self._config.launch.restarts:
                    raise RunError(f"{error}\nlaunch.restarts allows no more replacements in this step") from None
                log.warning("%s; starting another", error.summary)
                self._losses, self._held = losses, -1
                self._replace(error.worker)

    def _replace(self, lost: Remote[GeneratorWorker]) -> None:
        self._generator.replace(lost)


class _Phase(NamedTuple):
    name: str
    do: Callable[[], object]
    undo_name: str | None
    undo: Callable[[], object]


class ColocatedRefit(Refit):
    """A ladder of phases, climbed for generation and descended for training.

    A phase counts as entered before it starts, and each of them and each undoing may be repeated.
    So after an error anywhere, going either way again ends in a whole state.
    """

    def __init__(
        self, config: Config, trainer: Trainer, generator: Generator, timed: Timed = lambda _: nullcontext()
    ) -> None:
        super().__init__(config, trainer, generator)
        self._timed, wake, park, unpark = timed, generator.on_all, trainer.park, trainer.unpark
        self._phases = [
            _Phase("offload_optimizer", partial(park, "optimizer"), "restore_optimizer", partial(unpark, "optimizer")),
            _Phase("wake_weights", partial(wake, GeneratorWorker.wake_weights), None, self._sleep),
            _Phase("sync", self._sync, None, lambda: None),
            _Phase("offload_params", self._offload_params, "restore_params", partial(unpark, "params")),
            _Phase("wake_cache", partial(wake, GeneratorWorker.wake_cache), "sleep", self._sleep),
        ]
        self._done = self._entered = 0
        self._descending = False

    def to_training(self) -> None:
        self._recovering(self._descend)

    def _to_generation(self) -> int:
        if self._descending:
            self._descend()
        for phase in self._phases[self._done :]:
            self._entered = self._done + 1
            with self._timed(f"refit/{phase.name}"):
                phase.do()
            self._done += 1
        return self._held

    def _descend(self) -> None:
        self._descending = True
        for phase in self._phases[: self._entered][::-1]:
            with self._timed(f"refit/{phase.undo_name}") if phase.undo_name else nullcontext():
                phase.undo()
            self._entered -= 1
        self._done, self._descending = 0, False

    def _sleep(self) -> None:
        self._held = -1
        self._generator.on_all(GeneratorWorker.sleep)

    def _offload_params(self) -> None:
        if self._config.sync.mode == "direct":  # the readers' mappings would keep the memory
            self._generator.on_all(GeneratorWorker.disconnect)
        self._park_params()

    def _park_params(self) -> None:
        if self._config.sync.mode == "direct":
            self._pushed = -1
            self._trainer.unpublish()
        self._trainer.park("params")

    def _replace(self, lost: Remote[GeneratorWorker]) -> None:
        """The new engine needs the device to itself. From the top of the ladder, all else is as usual."""
        if self._newest >= 0:
            self._entered, self._descending = len(self._phases), True
            self._trainer.park("optimizer")
            self._park_params()
        self._generator.replace(lost)
