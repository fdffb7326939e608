"""Get each version from the trainer to the generator, whether they have their own devices or take turns on them."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

from shardwise.config.sections import Config
from shardwise.errors import InputError
from shardwise.rl.generator.keeper import Keeper
from shardwise.rl.generator.messages import Coming, Finishing
from shardwise.rl.generator.replica import Replica
from shardwise.rl.generator.replicas import Generator
from shardwise.rl.generator.worker import GeneratorWorker
from shardwise.rl.trainer.ranks import Trainer
from shardwise.run.footprint.memory import Arrangement
from shardwise.weights.sync.connection import Pulled

Timed = Callable[[str], AbstractContextManager[None]]

_NO_VERSION = -1
_LINGER_SECONDS = 0.5  # for the next call on the trainer, before replies that it interrupted get the devices back
_PATIENCE_SECONDS = 10.0  # for a sync or a call on the trainer, while replies wait for weights that are gone
_WEIGHTS_GONE = (
    "the generator has no weights to sample from until the next sync: with sync.mode=direct it reads the trainer's, "
    "and those have changed since the last one. Call sync() after optim_step(), or set sync.mode=staged"
)


class Refit(Keeper):
    """With both sides in memory: a push, and a pull by each replica once it has come to rest."""

    def __init__(self, config: Config, trainer: Trainer, generator: Generator, *, shares: bool) -> None:
        """`shares` says that the replicas read the trainer's own weights, which are then published directly."""
        super().__init__(generator, config.launch.restarts)
        self._shares, self._direct = shares, shares or config.sync.mode == "direct"
        self._config, self._trainer = config, trainer
        self._finishing: Finishing = "begun" if config.rollout.in_flight == "finish" else "none"
        self._newest = self._pushed = _NO_VERSION
        self._updated = False  # whether the trainer's weights have moved on from the newest version
        self._trained_at = time.monotonic()
        self.push_rise = 0

    @property
    def pulled(self) -> Pulled:
        return self._generator.pulled

    def wait_for_generator(self) -> None:
        """Until every replica has started."""
        with self._exclusive:
            self._recovering(self._generator.wait_until_started)

    def snapshot_generator(self) -> list[str]:
        """What holds each replica's memory, as text."""
        with self._exclusive:
            return self._recovering(self._generator.snapshot_memory)

    def publish(self, version: int) -> None:
        """Every reply that starts from now on has that version or a later one. Do not call it within `training`.

        Unless the generator runs ahead, this also waits until every replica has pulled it.
        """
        with self._exclusive:  # so that no push takes the slot of a version that is being pulled
            is_new = version != self._newest
            if is_new:
                self._newest, self._updated, self._losses = version, False, 0
            if self._config.rollout.ahead:
                self._push()
                coming = Coming(self._trainer.address, version, self._config.launch.timeout)
                self._generator.hold(self._finishing, coming)
                return
            self._generator.failures.check()
            if is_new:
                self._outdate()
            self._recovering(self._to_generation)

    @contextmanager
    def training(self, *, updates: bool = False) -> Iterator[None]:
        """Goes around any use of the trainer, which has all its state meanwhile. `updates` if its weights change."""
        with nullcontext() if self._config.rollout.ahead else self._exclusive:
            self._recovering(self._to_training)
            if updates and self._shares and not self._updated:
                self._recovering(self._take_weights_back)
            self._updated = self._updated or updates
            try:
                yield
            finally:
                self._trained_at = time.monotonic()

    @property
    def _can_pull(self) -> bool:
        """Whether the newest version is still to be had."""
        if self._direct and self._updated:
            return False
        return self._newest != _NO_VERSION

    def _is_due(self) -> bool:
        return self._can_pull and super()._is_due()

    def _attend(self) -> None:
        super()._attend()
        if self._updated and not self._can_pull and time.monotonic() - self._trained_at > _PATIENCE_SECONDS:
            self._generator.refuse_held_replies(InputError(_WEIGHTS_GONE))

    def _set_going(self) -> None:
        replicas = self._generator.at_rest()
        self._pull(replicas)
        self._generator.resume(replicas)

    def _outdate(self) -> None:
        """There is a newer version than the replicas have."""
        self._generator.hold(self._finishing)

    def _to_generation(self) -> None:
        if any(replica.held for replica in self._generator.replicas):
            self._push()
            self._generator.wait_until_at_rest()
            self._set_going()

    def _to_training(self) -> None:
        """The trainer always has its state."""

    def _take_weights_back(self) -> None:
        self._bring_to_rest()
        self._generator.on_all(GeneratorWorker.give_back_weights)

    def _bring_to_rest(self) -> None:
        self._generator.hold(self._finishing)
        self._generator.wait_until_at_rest()

    def _push(self) -> None:
        if self._pushed != self._newest:
            self.push_rise, self._pushed = self._trainer.push(self._newest), self._newest

    def _pull(self, replicas: list[Replica]) -> None:
        self._push()
        self._generator.pull(self._trainer.address, self._newest, replicas)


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

    def __init__(self, config: Config, trainer: Trainer, generator: Generator, timed: Timed, *, shares: bool) -> None:
        super().__init__(config, trainer, generator, shares=shares)
        self._timed, wake, park, unpark = timed, generator.on_all, trainer.park, trainer.unpark
        self._phases = [
            _Phase("offload_optimizer", partial(park, "optimizer"), "restore_optimizer", partial(unpark, "optimizer")),
            _Phase("wake_weights", partial(wake, GeneratorWorker.wake_weights), None, self._sleep),
            _Phase("sync", lambda: self._pull(generator.replicas), None, lambda: None),
            _Phase("offload_params", self._offload_params, "restore_params", partial(unpark, "params")),
            _Phase("wake_cache", partial(wake, GeneratorWorker.wake_cache), "sleep", self._sleep),
        ]
        self._done = self._entered = 0
        self._descending = False
        self._interrupted = False  # whether replies were open when the trainer was last called

    def _is_due(self) -> bool:
        if not (self._can_pull and self._generator.has_requests and self._generator.at_rest()):
            return False
        return not self._interrupted or time.monotonic() - self._trained_at > _LINGER_SECONDS

    def _set_going(self) -> None:
        self._to_generation()

    def _outdate(self) -> None:
        self._descending = True

    def _to_generation(self) -> None:
        if self._descending:
            self._descend()
        for phase in self._phases[self._done :]:
            self._entered = self._done + 1
            with self._timed(f"refit/{phase.name}"):
                phase.do()
            self._done += 1
        self._interrupted = False
        self._generator.resume([replica for replica in self._generator.replicas if replica.held])

    def _to_training(self) -> None:
        self._descend()
        self._interrupted = self._generator.has_requests

    def _descend(self) -> None:
        self._descending = True
        if self._entered:
            self._bring_to_rest()
        for phase in self._phases[: self._entered][::-1]:
            with self._timed(f"refit/{phase.undo_name}") if phase.undo_name else nullcontext():
                phase.undo()
            self._entered -= 1
        self._done, self._descending = 0, False

    def _sleep(self) -> None:
        self._generator.on_all(GeneratorWorker.sleep)

    def _offload_params(self) -> None:
        if self._direct and not self._shares:  # the readers' mappings would keep the memory
            self._generator.on_all(GeneratorWorker.disconnect)
        self._park_params()

    def _park_params(self) -> None:
        if self._shares:  # the generator samples from the policy's
            self._trainer.park("params", policy=False)
            return
        if self._direct:
            self._pushed = _NO_VERSION
            self._trainer.unpublish()
        self._trainer.park("params")

    def _replace(self, lost: Replica) -> None:
        """The new engine needs the device to itself. From the top of the ladder, all else is as usual."""
        if self._newest != _NO_VERSION:
            self._generator.hold("all")  # so that the others' batches stay as they are, and round as they would have
            self._entered, self._descending = len(self._phases), True
            self._trainer.park("optimizer")
            self._park_params()
        self._generator.replace(lost)


def start_refit(
    config: Config,
    trainer: Trainer,
    generator: Generator,
    arrangement: Arrangement,
    timed: Timed = lambda _: nullcontext(),
) -> Refit:
    """Its thread ends with the generator. `timed` goes around each phase of taking turns."""
    roles, shares = (config, trainer, generator), arrangement.shares
    if shares:
        trainer.mode = "direct"
    refit = ColocatedRefit(*roles, timed, shares=shares) if arrangement.parks else Refit(*roles, shares=shares)
    refit.start()
    return refit
