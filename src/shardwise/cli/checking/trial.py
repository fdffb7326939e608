"""Two short steps on the user's layout, and then each thing that they are compared with, one after another."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from shardwise.base.sizes import parse_budget
from shardwise.cli.checking import verdicts
from shardwise.cli.checking.judge import Judge, Judgement, JudgeSetup
from shardwise.config.sections import CheckpointSettings, Config
from shardwise.errors import RunError
from shardwise.rl.algorithms.settings import SFT
from shardwise.rl.generator.replicas import Generator
from shardwise.rl.generator.worker import GeneratorWorker
from shardwise.rl.model.files import read_config
from shardwise.rl.model.settings import LoraSettings
from shardwise.rl.records.datum import Datum
from shardwise.rl.records.requests import Drawn, Request
from shardwise.rl.records.trajectory import Trajectory
from shardwise.rl.trainer.ranks import Trainer
from shardwise.rl.trainer.roles import plain_layout
from shardwise.rl.workers.placement import Placement, Seat
from shardwise.rl.workers.remote import Spec
from shardwise.rl.workers.workers import Workers
from shardwise.run import origin
from shardwise.run.generator_setup import start_generator
from shardwise.run.inputs import read_inputs
from shardwise.run.orders import Order
from shardwise.run.team import Hooks, Team
from shardwise.run.trainer_setup import start_trainer
from shardwise.run.update import UpdateResult, accumulate_gradient, update_policy
from shardwise.run.workplace import Workplace, open_workplace
from shardwise.weights.checkpoint.assets import copy_assets
from shardwise.weights.checkpoint.export import Saved, new_folder, weights_of

_PROMPTS, _NEW_TOKENS = 4, 16
_ADVANTAGES = [1.3, -0.7, 0.4]  # not from the rewards, which may all be equal

Groups = list[list[Trajectory]]

log = logging.getLogger(__name__)


class _Undisturbed(NamedTuple):
    batches: list[Groups]  # sampled before and after the first update
    probed: list[Drawn]  # by the generator, once it had been synced with that update
    gradient: list[float]
    weights: list[list[float]]  # after each update
    logprob_gaps: list[float]
    rise: int
    exact: bool


def run_checks(config: Config) -> list[verdicts.Verdict]:
    beside = next(folder for folder in Path(config.run.dir).parents if folder.is_dir())  # which every node sees
    with tempfile.TemporaryDirectory(prefix=".shardwise-check-", dir=beside) as folder:
        config = origin.with_model_in(replace(config, run=replace(config.run, dry=False)), Path(folder))
        config = _for_a_trial(config, Path(folder, "run"))
        with open_workplace(config, read_inputs(config)) as workplace:
            return _Trial(workplace).run()


def _for_a_trial(config: Config, run_dir: Path) -> Config:
    """The same layout, with one synchronous update a step, and nothing written where the real run writes."""
    if config.algorithm.loss == SFT:  # the checks need samples, whatever they are worth
        config = replace(config, algorithm=replace(config.algorithm, loss="ppo"), reward="none")
    return replace(
        config,
        run=replace(config.run, dir=str(run_dir)),
        rollout=replace(config.rollout, ahead=0),
        algorithm=replace(config.algorithm, mini_batches=1, epochs=1, mask_truncated=False),
        checkpoint=CheckpointSettings(),
        launch=replace(config.launch, restarts=0),
    )


class _Trial:
    def __init__(self, workplace: Workplace) -> None:
        config, inputs = workplace.config, workplace.inputs
        self._workplace, self._config, self._inputs = workplace, config, inputs
        self._placement, self._folder = workplace.site.placement, workplace.folder.path
        self._checkpoint, self._budget = self._folder / "checkpoint", parse_budget(config.sync.budget)
        self._sampling = replace(inputs.sampling, max_new_tokens=min(_NEW_TOKENS, inputs.sampling.max_new_tokens))
        width = read_config(inputs.model_folder).get_text_config().hidden_size
        self._lr = min(1e-3, 0.05 / width) * (10 if config.lora.rank else 1)  # so that stale weights would show

    def run(self) -> list[verdicts.Verdict]:
        log.info("sampling and training for two steps")
        run = self._undisturbed()
        limits = verdicts.EXACT if run.exact else verdicts.ROUNDED
        log.info("starting a fresh generator from the trained weights")
        fresh = self._fresh(run)
        log.info("computing the first gradient in another way")
        plain, compared = self._plain_gradient(run.batches[0])
        log.info("resuming from the first step, with the same samples")
        resumed = self._resumed(run.batches[1])
        log.info("scoring the first samples with plain transformers")
        return [
            verdicts.synced_equals_fresh(run.probed, fresh, limits.sync),
            verdicts.logprobs_agree(run.logprob_gaps, limits.logprobs),
            verdicts.gradients_agree(run.gradient, plain, compared, limits.gradient),
            verdicts.resume_agrees(run.weights[0], run.weights[1], resumed, limits.resume),
            verdicts.memory_holds(run.rise, self._budget),
            self._against_transformers(run.batches[0], limits.logprobs),
        ]

    def _undisturbed(self) -> _Undisturbed:
        with closing(Team(self._workplace, Hooks())) as team:
            trainer = team.trainer
            team.build()
            trainer.load()
            first = self._sample(team, 0)
            with team.training(updates=True):
                gradient = self._gradient(trainer, first)
                results = [self._update(trainer, first)]
                weights = [trainer.sketch_weights()]
                trainer.save(str(self._checkpoint), {}, background=False)
            second = self._sample(team, 1)
            probed = self._probe(team.workers, team.sampling.generator, first)
            with team.training(updates=True):
                results.append(self._update(trainer, second))
                weights.append(trainer.sketch_weights())
                rise = self._rise_of_a_sync(team)
            exact = trainer.compute_dtype() == "float32" and "quantization" not in self._config.generator.engine_args
        gaps = [result.metrics["logprob_gap"] for result in results]
        return _Undisturbed([first, second], probed, gradient, weights, gaps, rise, exact)

    def _sample(self, team: Team, version: int) -> Groups:
        """Publish the trainer's weights, and sample the longest prompts, so that a prefix cache keeps something."""
        count = max(_PROMPTS, self._config.generator.replicas)
        examples = sorted(self._inputs.train[:1024], key=lambda each: -len(str(each.prompt)))[:count]
        team.publish(version)
        order = Order(examples, len(_ADVANTAGES), self._sampling, version, version)
        groups = [group.trajectories for group in team.workers.wait(team.sampler.start_all(order, list)) if group]
        if not groups:
            raise RunError("the reward failed on every prompt")
        return groups

    def _probe(self, workers: Workers, generator: Generator, groups: Groups) -> list[Drawn]:
        """What a generator replies to the prompts that these groups began with, at fixed seeds."""
        prompts = [group[0].spans[0] for group in groups if group[0].spans]
        seeds = range(len(_ADVANTAGES))
        requests = [Request(each.tokens, seed, self._sampling, each.images) for each in prompts for seed in seeds]
        return [workers.wait(reply).parts[0] for reply in generator.submit(requests)]

    def _gradient(self, trainer: Trainer, groups: Groups) -> list[float]:
        accumulate_gradient(trainer, groups, [_ADVANTAGES] * len(groups), self._config)
        return trainer.sketch_gradient()

    def _update(self, trainer: Trainer, groups: Groups) -> UpdateResult:
        return update_policy(trainer, groups, [_ADVANTAGES] * len(groups), self._config, self._lr)

    def _rise_of_a_sync(self, team: Team) -> int:
        """Of the third in a row, when both of the publisher's slots have been touched and mapped."""
        trainer, generator = team.trainer, team.sampling.generator
        if self._placement.colocated:
            trainer.park("optimizer")
            generator.on_all(GeneratorWorker.wake_weights)
        for version in (2, 3, 4):
            rise = max(trainer.push(version), generator.pull(trainer.address, version).rise)
        return rise

    def _fresh(self, run: _Undisturbed) -> list[Drawn]:
        """The probe's replies from a generator that loads an export of the first update."""
        inputs, folder = self._inputs, self._folder / "export"
        dtype = "float32" if run.exact else "bfloat16"
        saved, original = Saved(self._checkpoint), self._workplace.original
        with (
            new_folder(folder) as aside,
            weights_of(saved, original, dtype, self._budget, merge=bool(self._config.lora.rank)) as weights,
        ):
            copy_assets(inputs.model_folder, aside)
            weights.write(aside)
        config = replace(self._config, lora=LoraSettings())
        with self._workers() as workers:
            generator = start_generator(workers, config, folder, self._placement, inputs.longest, from_files=True)
            try:
                return self._probe(workers, generator, run.batches[0])
            finally:
                generator.stop()

    def _plain_gradient(self, groups: Groups) -> tuple[list[float], str]:
        """On half the ranks, or on two; with FSDP alone; one unpacked sample at a time; and with the other offload."""
        config, placement = self._config, self._placement
        seats = placement.trainer[: len(placement.trainer) // 2]
        if not seats:
            spare = [Seat(seat.host, seat.devices[:1]) for seat in placement.generator if not placement.colocated]
            seats = [*placement.trainer, *spare[:1]]
        params = "host" if config.trainer.offload.params == "none" else "none"
        offload = replace(config.trainer.offload, params=params, optimizer="host")
        settings = replace(plain_layout(config.trainer), ranks=len(seats), replicas=1)
        settings = replace(settings, micro_batch_tokens=1, offload=offload)
        has_images = any(datum.images for datum in _data_of(groups))  # which need the packed path
        config = replace(config, trainer=settings, model=replace(config.model, packing=has_images))
        ranks = "1 rank" if len(seats) == 1 else f"{len(seats)} ranks"
        with self._trainer(config, placement._replace(trainer=seats)) as trainer:
            trainer.load()
            return self._gradient(trainer, groups), f"single samples on {ranks} with offload.params={params}"

    def _resumed(self, groups: Groups) -> list[float]:
        with self._trainer(self._config, self._placement) as trainer:
            trainer.restore(str(self._checkpoint))
            self._update(trainer, groups)
            return trainer.sketch_weights()

    def _against_transformers(self, groups: Groups, limit: float) -> verdicts.Verdict:
        data = [datum.with_choices(()) for datum in _data_of(groups)]  # transformers knows no nucleus
        judgement = self._judged(data)
        if judgement.obstacle:
            return verdicts.transformers_not_tried(judgement.obstacle)
        with self._trainer(self._config, self._placement) as trainer:
            trainer.load()
            ours = trainer.forward(data)
        sampled = [logprobs[datum.weights != 0] for datum, logprobs in zip(data, ours, strict=True)]
        return verdicts.transformers_agrees(sampled, judgement.logprobs, limit)

    def _judged(self, data: list[Datum]) -> Judgement:
        """On the first trainer rank's device, which is free by now."""
        seat = self._placement.trainer[0]
        model = replace(self._config.model, path=str(self._inputs.model_folder))
        with self._workers() as workers:
            spec = Spec("plain transformers", host=seat.host)
            judge = workers.start(spec, Judge, JudgeSetup(model, seat.devices[0], self._sampling))
            workers.collect([judge.started])
            return workers.collect([judge.call(Judge.judge, data)])[0]

    @contextmanager
    def _trainer(self, config: Config, placement: Placement) -> Iterator[Trainer]:
        """A new trainer, with no weights yet."""
        with self._workers() as workers:
            trainer = start_trainer(workers, config, self._inputs.model_folder, placement, self._inputs.sampling)
            trainer.build()
            yield trainer

    def _workers(self) -> closing[Workers]:
        launch = self._config.launch
        return closing(Workers(self._workplace.site.launcher, launch.timeout, launch.silence))


def _data_of(groups: Groups) -> list[Datum]:
    return [datum for group in groups for trajectory in group for datum in trajectory.data()]
