"""One life of a run's trainer and generator. If a trainer rank is lost, the run goes on with a new team."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from shardwise.errors import InputError
from shardwise.rl.generator.replicas import Generator
from shardwise.rl.rewards.tray import Tokenised
from shardwise.rl.trainer.ranks import Trainer
from shardwise.rl.workers.workers import Workers
from shardwise.run.arrangement import arrange, arrange_without_accelerators, describe
from shardwise.run.footprint.memory import Arrangement
from shardwise.run.generator_setup import start_generator
from shardwise.run.refit import Refit, Timed, start_refit
from shardwise.run.sampler import Sampler
from shardwise.run.trainer_setup import start_trainer
from shardwise.run.workplace import Workplace
from shardwise.serving.checks import check_on_accelerator

log = logging.getLogger(__name__)


def classify_on(ranks: Trainer, sequences: dict[Path, list[Tokenised]]) -> dict[Path, list[float]]:
    """The logits of each reward model, by its folder."""
    logits = {}
    for folder, own in sequences.items():
        types = [each.types for each in own if each.types is not None]
        logits[folder] = ranks.classify([each.tokens for each in own], str(folder), types)
    return logits


class Hooks(NamedTuple):
    """How a loop takes part in a team's work."""

    interruption: Callable[[], None] = lambda: None  # is called during waits, and may raise to end them
    timed: Timed = lambda _: nullcontext()
    lockstep: bool = False  # it samples nothing between an update and the sync after it


class SamplingSide(NamedTuple):
    """The half that SFT does without."""

    arrangement: Arrangement
    generator: Generator
    refit: Refit
    sampler: Sampler


class Team:
    """Its workers start side by side as it is made. `build` waits for them."""

    def __init__(self, workplace: Workplace, hooks: Hooks) -> None:
        config, inputs, site = workplace.config, workplace.inputs, workplace.site
        self._config, self._placement = config, site.placement
        self.closed = False
        self._sampling: SamplingSide | None = None
        self.workers = Workers(site.launcher, config.launch.timeout, config.launch.silence, hooks.interruption)
        try:
            self.trainer = start_trainer(self.workers, config, inputs.model_folder, site.placement, inputs.sampling)
            if workplace.user_code:
                arrangement = self._arrange(workplace, lockstep=hooks.lockstep)
                self.trainer.slots = arrangement.slots
                generator = start_generator(
                    self.workers, config, inputs.model_folder, site.placement, inputs.longest, arrangement=arrangement
                )
                refit = start_refit(config, self.trainer, generator, arrangement, hooks.timed)
                sampler = Sampler(config, inputs, workplace.user_code, generator.submit, self._classify)
                self._sampling = SamplingSide(arrangement, generator, refit, sampler)
        except BaseException:
            self.close()
            raise

    @property
    def sampling(self) -> SamplingSide:
        if self._sampling is None:
            raise InputError("a run with algorithm.loss=sft has no generator")
        return self._sampling

    @property
    def sampler(self) -> Sampler:
        return self.sampling.sampler

    def build(self) -> None:
        """Wait until the trainer has its shards, which are still empty."""
        facts = self.trainer.device_facts()
        if self._sampling:
            arrangement = self._sampling.arrangement
            log.info("%s", describe(self._config, self._placement, facts, arrangement))
            if arrangement.parks or arrangement.generator_memory:
                self._sampling.refit.wait_for_generator()  # an engine measures the free memory as it starts
        else:
            log.info("the trainer runs on %s", " and ".join(sorted({each.name for each in facts})))
        self.trainer.build()

    def training(self, *, updates: bool = False) -> AbstractContextManager[None]:
        """Goes around any use of the trainer, which may need its device back. `updates` if its weights change."""
        return self._sampling.refit.training(updates=updates) if self._sampling else nullcontext()

    def publish(self, version: int) -> None:
        """Have the generator sample from the trainer's weights from now on."""
        if self._sampling:
            self._sampling.refit.publish(version)

    def snapshot_memory(self) -> str:
        """What holds each worker's memory."""
        generator = self._sampling.refit.snapshot_generator() if self._sampling else []
        return "\n".join([*self.trainer.snapshot_memory(), *generator])

    def stop_sampling(self) -> None:
        """The trainer stays, so that it can still save."""
        if self._sampling:
            self._sampling.sampler.close()
            self._sampling.generator.stop()

    def close(self) -> None:
        self.closed = True
        try:
            self.stop_sampling()
        finally:
            self.workers.close()

    def _classify(self, sequences: dict[Path, list[Tokenised]]) -> dict[Path, list[float]]:
        with self.training():
            return classify_on(self.trainer, sequences)

    def _arrange(self, workplace: Workplace, *, lockstep: bool) -> Arrangement:
        config, inputs = self._config, workplace.inputs
        if not self._placement.accelerated:
            return arrange_without_accelerators(config, self._placement, lockstep=lockstep)
        if config.generator.engine == "vllm":
            check_on_accelerator(config.model.dtype, config.lora.rank)
        facts = self.trainer.device_facts()  # the driver must not start an accelerator, and may have none
        return arrange(config, self._placement, facts, inputs.model_folder, inputs.longest, lockstep=lockstep)
