"""Two short steps on the user's layout, and then each thing that they are compared with, one after another."""

import logging
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from shardwise.base.sizes import parse_budget
from shardwise.cli.checking import verdicts
from shardwise.cli.checking.judge import Judge, Judgement, JudgeSetup
from shardwise.config.sections import Config
from shardwise.errors import CheckpointError, RunError
from shardwise.rl.generator.worker import GeneratorWorker
from shardwise.rl.model.files import read_config
from shardwise.rl.model.settings import LoraSettings
from shardwise.rl.records.rollout import Rollout, Sample
from shardwise.rl.rewards.scorer import Scorer
from shardwise.rl.workers.placement import Seat
from shardwise.rl.workers.remote import Spec
from shardwise.rl.workers.workers import Workers
from shardwise.run import origin
from shardwise.run.experience import Group, images_of
from shardwise.run.generator_setup import start_generator
from shardwise.run.inputs import Inputs, read_inputs
from shardwise.run.launching import Site, open_backend
from shardwise.run.preflight import examine_model
from shardwise.run.team import Team
from shardwise.run.trainer_setup import start_trainer
from shardwise.weights.checkpoint.assets import copy_assets
from shardwise.weights.checkpoint.export import Saved, new_folder, weights_of
from shardwise.weights.checkpoint.original import Original

_PROMPTS, _NEW_TOKENS = 4, 16
_ADVANTAGES = (1.3, -0.7, 0.4)  # not from the rewards, which may all be equal

log = logging.getLogger(__name__)


class _Undisturbed(NamedTuple):
    batches: list[list[Group]]  # sampled before and after the first update
    gradient: list[float]
    weights: list[list[float]]  # after each update
    logprob_gaps: list[float]
    rise: int
    exact: bool


def run_checks(config: Config) -> list[verdicts.Verdict]:
    config = replace(config, run=replace(config.run, dry=False))
    beside = next(folder for folder in Path(config.run.dir).parents if folder.is_dir())  # which every node sees
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=".shardwise-check-", dir=beside))
        config = origin.with_model_in(config, Path(folder))
        inputs = read_inputs(config)
        original = examine_model(inputs)
        assert original
        config = replace(
            config,
            run=replace(config.run, dir=folder),
            rollout=replace(config.rollout, ahead=0),
            algorithm=replace(config.algorithm, mini_batches=1, epochs=1),
            launch=replace(config.launch, restarts=0),
        )
        scorer = stack.enter_context(
            closing(Scorer(config.reward, config.scoring, config.launch.timeout, inputs.columns))
        )
        return _Trial(config, inputs, original, stack.enter_context(open_backend(config))).run(scorer)


class _Trial:
    def __init__(self, config: Config, inputs: Inputs, original: Original, backend: Site) -> None:
        self._config, self._inputs, self._original, self._backend = config, inputs, original, backend
        self._checkpoint, self._budget = Path(config.run.dir, "checkpoint"), parse_budget(config.sync.budget)
        width = read_config(inputs.model_folder).get_text_config().hidden_size
        self._lr = min(1e-3, 0.05 / width) * (10 if config.lora.rank else 1)  # so that stale weights would show

    def run(self, scorer: Scorer) -> list[verdicts.Verdict]:
        log.info("sampling and training for two steps")
        run = self._undisturbed(scorer)
        limits = verdicts.EXACT if run.exact else verdicts.ROUNDED
        log.info("starting a fresh generator from the trained weights")
        synced, fresh = [each for group in run.batches[1] for each in group.rollouts], self._fresh(run)
        log.info("computing the first gradient in another way")
        plain, compared = self._plain_gradient(run.batches[0])
        log.info("resuming from the first step, with the same samples")
        resumed = self._resumed(run.batches[1])
        log.info("scoring the first samples with plain transformers")
        return [
            verdicts.synced_equals_fresh(synced, fresh, limits.sync),
            verdicts.logprobs_agree(run.logprob_gaps, limits.logprobs),
            verdicts.gradients_agree(run.gradient, plain, compared, limits.gradient),
            verdicts.resume_agrees(run.weights[0], run.weights[1], resumed, limits.resume),
            verdicts.memory_holds(run.rise, self._budget),
            self._against_transformers(run.batches[0], limits.logprobs),
        ]

    def _undisturbed(self, scorer: Scorer) -> _Undisturbed:
        config, inputs = self._config, self._inputs
        count = max(_PROMPTS, config.generator.replicas)
        examples = sorted(inputs.train[:1024], key=lambda each: -len(str(each.prompt)))[:count]  # for a prefix cache
        sampling = replace(inputs.sampling, max_new_tokens=min(_NEW_TOKENS, inputs.sampling.max_new_tokens))
        batches, weights, gaps = [], [], []
        with self._workers() as workers, closing(Team(config, inputs, workers, self._backend, scorer)) as team:
            team.build()
            team.trainer.load()
            for version in (0, 1):
                team.refit.publish(version)
                batches.append(groups := team.sampler.sample(examples, version, 0, len(_ADVANTAGES), sampling).groups)
                if not groups:
                    raise RunError("the reward failed on every prompt")
                team.refit.to_training()
                if version == 0:
                    gradient = team.trainer.sketch_gradient(_samples(groups), images_of(groups))
                gaps.append(team.trainer.step(_samples(groups), images_of(groups), self._lr).metrics["logprob_gap"])
                weights.append(team.trainer.sketch_weights())
                if version == 0:
                    team.trainer.save(self._checkpoint, {}, background=False)
            exact = team.trainer.compute_dtype() == "float32" and "quantization" not in config.generator.engine_args
            return _Undisturbed(batches, gradient, weights, gaps, self._rise_of_a_sync(team), exact)

    def _rise_of_a_sync(self, team: Team) -> int:
        """Of the third in a row, when both of the publisher's slots have been touched and mapped."""
        if self._backend.placement.colocated:
            team.trainer.park("optimizer")
            team.generator.on_all(GeneratorWorker.wake_weights)
        for version in (2, 3, 4):
            rise = max(team.trainer.push(version), team.generator.pull(team.trainer.address, version).rise)
        return rise

    def _fresh(self, run: _Undisturbed) -> list[Rollout]:
        config, inputs, folder = self._config, self._inputs, Path(self._config.run.dir, "export")
        dtype = "float32" if run.exact else "bfloat16"
        saved, merge = Saved(self._checkpoint), bool(config.lora.rank)
        with (
            new_folder(folder) as aside,
            weights_of(saved, self._original, dtype, self._budget, merge=merge) as weights,
        ):
            copy_assets(inputs.model_folder, aside)
            weights.write(aside)
        config, groups = replace(config, lora=LoraSettings()), run.batches[1]
        with self._workers() as workers:
            generator = start_generator(
                workers, config, folder, self._backend.placement, inputs.longest, from_files=True
            )
            generator.wait_until_started()
            generation = generator.generation([group.request for group in groups], groups[0].rollouts[0].sampling)
            return [rollout for _, rollouts in sorted(generation.finished(0)) for rollout in rollouts]

    def _plain_gradient(self, groups: list[Group]) -> tuple[list[float], str]:
        """On half the ranks, or on two; with FSDP alone; one unpacked sample at a time; and with the other offload."""
        config, placement = self._config, self._backend.placement
        seats = placement.trainer[: len(placement.trainer) // 2]
        if not seats:
            spare = [Seat(seat.host, seat.devices[:1]) for seat in placement.generator if not placement.colocated]
            seats = [*placement.trainer, *spare[:1]]
        params = "host" if config.trainer.offload.params == "none" else "none"
        offload = replace(config.trainer.offload, params=params, optimizer="host")
        trainer = replace(config.trainer, ranks=len(seats), tp=1, replicas=1, micro_batch_tokens=1, offload=offload)
        images = images_of(groups)  # which need the packed path
        config = replace(config, trainer=trainer, model=replace(config.model, packing=bool(images)))
        with self._workers() as workers:
            plain = start_trainer(workers, config, self._inputs.model_folder, placement._replace(trainer=seats))
            plain.build()
            plain.load()
            described = f"single samples on {len(seats)} rank{'s' * (len(seats) > 1)} with offload.params={params}"
            return plain.sketch_gradient(_samples(groups), images), described

    def _resumed(self, groups: list[Group]) -> list[float]:
        with self._workers() as workers:
            trainer = start_trainer(workers, self._config, self._inputs.model_folder, self._backend.placement)
            trainer.build()
            if isinstance(fault := trainer.restore(self._checkpoint), str):
                raise CheckpointError(fault)
            trainer.step(_samples(groups), images_of(groups), self._lr)
            return trainer.sketch_weights()

    def _against_transformers(self, groups: list[Group], limit: float) -> verdicts.Verdict:
        """A trainer reports its gap to the log-probabilities that its samples carry, so they are given the judge's."""
        judgement = self._judged(groups)
        if judgement.obstacle:
            return verdicts.transformers_not_tried(judgement.obstacle)
        logprobs = iter(judgement.logprobs)
        judged = [
            group._replace(rollouts=[replace(rollout, logprobs=next(logprobs)) for rollout in group.rollouts])
            for group in groups
        ]
        with self._workers() as workers:
            trainer = start_trainer(workers, self._config, self._inputs.model_folder, self._backend.placement)
            trainer.build()
            trainer.load()
            gap = trainer.step(_samples(judged), images_of(judged), 0.0).metrics["logprob_gap"]
        return verdicts.transformers_agrees(gap, limit)

    def _judged(self, groups: list[Group]) -> Judgement:
        """On the first trainer rank's device, which is free by now."""
        seat = self._backend.placement.trainer[0]
        setup = JudgeSetup(replace(self._config.model, path=str(self._inputs.model_folder)), seat.devices[0])
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        with self._workers() as workers:
            judge = workers.start(Spec("plain transformers", host=seat.host), Judge, setup)
            workers.collect([judge.started])
            call = judge.call(Judge.judge, rollouts, dict(images_of(groups)))
            judgement: Judgement = workers.collect([call])[0]
        return judgement

    def _workers(self) -> closing[Workers]:
        return closing(Workers(self._backend.launcher, self._config.launch.timeout, self._config.launch.silence))


def _samples(groups: list[Group]) -> list[list[Sample]]:
    return [list(map(Sample, group.rollouts, _ADVANTAGES)) for group in groups]
