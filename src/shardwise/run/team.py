"""One life of a run's trainer and generator. If a trainer rank is lost, the run goes on with a new team."""

from contextlib import nullcontext

from shardwise.run.config import Config
from shardwise.run.inputs import Inputs
from shardwise.run.launch.backends import Backend
from shardwise.run.launch.workers import Workers
from shardwise.run.refit import ColocatedRefit, Refit, Timed
from shardwise.run.roles.generator import Generator
from shardwise.run.roles.scorer import Scorer
from shardwise.run.roles.trainer import Trainer
from shardwise.run.sampler import Sampler


class Team:
    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        workers: Workers,
        backend: Backend,
        scorer: Scorer,
        timed: Timed = lambda _: nullcontext(),
    ) -> None:
        self._ahead, placement = config.rollout.ahead, backend.placement
        self.trainer = Trainer(workers, config, inputs.model_folder, placement)
        self.generator = Generator(workers, config, inputs.model_folder, placement, inputs.longest)
        roles = config, self.trainer, self.generator
        self.refit = ColocatedRefit(*roles, timed) if placement.colocated else Refit(*roles)
        self.sampler = Sampler(config, inputs, workers, self.generator, self.refit, scorer)

    def build(self) -> None:
        self.refit.start()
        self.trainer.build()

    def close(self) -> None:
        """The trainer stays, so that it can still save."""
        self.sampler.close()
        self.generator.stop()

    def snapshot_memory(self) -> str:
        """A generator that runs ahead is busy, and is not asked."""
        generator = [] if self._ahead else self.refit.with_generator(lambda _: self.generator.snapshot_memory())
        return "\n".join([*self.trainer.snapshot_memory(), *generator])
