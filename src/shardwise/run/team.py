"""One life of a run's trainer and generator. If a trainer rank is lost, the run goes on with a new team."""

import logging
from contextlib import nullcontext

from shardwise.config.sections import Config
from shardwise.rl.rewards.scorer import Scorer
from shardwise.rl.workers.workers import Workers
from shardwise.run.arrangement import arrange, arrange_without_accelerators, describe
from shardwise.run.generator_setup import start_generator
from shardwise.run.inputs import Inputs
from shardwise.run.launching import Site
from shardwise.run.refit import ColocatedRefit, Refit, Timed
from shardwise.run.sampler import Sampler
from shardwise.run.trainer_setup import start_trainer
from shardwise.serving.checks import check_on_accelerator

log = logging.getLogger(__name__)


class Team:
    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        workers: Workers,
        backend: Site,
        scorer: Scorer,
        timed: Timed = lambda _: nullcontext(),
    ) -> None:
        self._config, self._placement = config, backend.placement
        placement = backend.placement
        self.trainer = start_trainer(workers, config, inputs.model_folder, placement)
        if placement.accelerated:
            if config.generator.engine == "vllm":
                check_on_accelerator(config.model.dtype, config.lora.rank)
            facts = self.trainer.device_facts()  # the driver must not start an accelerator, and may have none
            self._arrangement = arrange(config, placement, facts, inputs.model_folder, inputs.longest)
        else:
            self._arrangement = arrange_without_accelerators(config, placement)
        self.trainer.slots = self._arrangement.slots
        self.generator = start_generator(
            workers, config, inputs.model_folder, placement, inputs.longest, arrangement=self._arrangement
        )
        roles = config, self.trainer, self.generator
        self.refit = ColocatedRefit(*roles, timed) if self._arrangement.parks else Refit(*roles)
        self.sampler = Sampler(config, inputs, workers, self.generator, self.refit, scorer)

    def build(self) -> None:
        log.info("%s", describe(self._config, self._placement, self.trainer.device_facts(), self._arrangement))
        if self._arrangement.parks or self._arrangement.generator_memory:
            self.refit.wait_for_generator()  # an engine measures the free memory as it starts
        self.trainer.build()

    def close(self) -> None:
        """The trainer stays, so that it can still save."""
        self.sampler.close()
        self.generator.stop()

    def snapshot_memory(self) -> str:
        """A generator that runs ahead is busy, and is not asked."""
        generator = (
            [] if self._config.rollout.ahead else self.refit.with_generator(lambda _: self.generator.snapshot_memory())
        )
        return "\n".join([*self.trainer.snapshot_memory(), *generator])
