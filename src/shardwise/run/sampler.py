"""Make each step's scored groups, on a thread of its own, so that it can run ahead of the trainer."""

import logging
import time
from concurrent.futures import Future
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from shardwise.base import threads
from shardwise.config.sections import Config
from shardwise.errors import RunError
from shardwise.rl.algorithms.weighting import overlong_shaping
from shardwise.rl.data.examples import Example
from shardwise.rl.data.order import take
from shardwise.rl.generator.replicas import Generator
from shardwise.rl.records.rollout import Request, Sampling, sample_seed
from shardwise.rl.rewards.messages import Moment, Score
from shardwise.rl.rewards.scorer import RewardFailedError, Scorer
from shardwise.rl.workers.workers import Workers
from shardwise.run.experience import Group, held_back_part
from shardwise.run.inputs import Inputs
from shardwise.run.refit import Refit

_LEAST_GROUPS_FOR_A_RATE = 100

log = logging.getLogger(__name__)


class Progress(msgspec.Struct, frozen=True):
    """All the sampler's state, which a checkpoint keeps."""

    position: int = 0  # prompts used
    dropped: int = 0  # groups, because their reward failed


class Scored(NamedTuple):
    groups: list[Group]
    waited: float  # seconds for rewards, after the generator had finished


class StepBatch(NamedTuple):
    sampled: list[Group]
    chosen: list[Group]  # to train on
    rounds: int
    dropped: int
    waited: float
    progress: Progress  # after it


class Sampler:
    def __init__(
        self, config: Config, inputs: Inputs, workers: Workers, generator: Generator, refit: Refit, scorer: Scorer
    ) -> None:
        self._config, self._inputs, self._workers = config, inputs, workers
        self._generator, self._refit, self._scorer = generator, refit, scorer
        self._thread = threads.Pool("sampler", 1, errors_to=threads.RESULT)
        self._coming: dict[int, Future[StepBatch]] = {}
        self._doubted_passing = False
        self.progress = Progress()

    def batch(self, step: int) -> StepBatch:
        """Also orders the batches that may be sampled from the weights as they are now."""
        for later in range(step, min(step + self._config.rollout.ahead, self._inputs.steps) + 1):
            if later not in self._coming:
                self._coming[later] = self._thread.submit(self._make_batch, later)
        return self._workers.wait(self._coming.pop(step))

    def validate(self) -> list[Group]:
        settings, inputs = self._config.val, self._inputs
        work = self._thread.submit(self.sample, inputs.val, None, 0, settings.n, inputs.val_sampling)
        groups = self._workers.wait(work).groups
        if not groups or len(inputs.val) - len(groups) > self._allowance(len(inputs.val)):
            raise RunError(f"{len(inputs.val) - len(groups)} validation groups failed, which is over scoring.drop_rate")
        if not self._doubted_passing and (part := held_back_part(groups, settings.passing)):
            self._doubted_passing = True
            log.warning(
                "no validation sample reaches val.passing=%g, so pass@k is 0, though the reward's part %r does. "
                "If other parts hold right answers below it, lower val.passing",
                settings.passing,
                part,
            )
        return groups

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def sample(self, examples: list[Example], step: int | None, first_slot: int, n: int, sampling: Sampling) -> Scored:
        """Each group is scored as soon as it has ended. Those whose reward failed are left out."""
        prompts, seed = self._inputs.prompts(examples, sampling), self._config.run.seed
        requests = [
            Request(
                tuple(tokens), tuple(sample_seed(seed, step, slot, at) for at in range(n)), images, text * bool(images)
            )
            for slot, (text, tokens, images) in enumerate(prompts, first_slot)
        ]
        generation, found, scoring = self._generator.generation(requests, sampling), {}, {}

        def generate(version: int) -> None:
            steps_an_epoch = self._inputs.epoch_length / self._config.rollout.prompts
            moment = Moment(version if step is None else max(step - 1, 0), self._inputs.steps, steps_an_epoch)
            for at, rollouts in generation.finished(version):
                completions = list(map(self._inputs.completion, rollouts))
                found[at] = Group(examples[at], prompts[at].text, requests[at], rollouts, completions)
                tokens = [each.response for each in rollouts]
                scoring[at] = self._scorer.submit(examples[at], completions, tokens, moment)

        self._refit.with_generator(generate)
        generated, groups = time.perf_counter(), []
        for at, group in sorted(found.items()):
            try:
                scores = [score for future in scoring[at] for score in self._workers.wait(future)]
            except RewardFailedError as error:
                if not self._config.scoring.drop_rate:
                    raise
                log.warning("%s; its group is dropped", error)
                continue
            groups.append(self._rewarded(group, scores, shaped=step is not None))
        return Scored(groups, time.perf_counter() - generated)

    def _make_batch(self, step: int) -> StepBatch:
        config, algorithm, before = self._config, self._config.algorithm, self.progress
        wanted, seed = config.rollout.prompts, config.run.seed if config.data.shuffle else None
        count, enough = (algorithm.filter_prompts or wanted, wanted) if algorithm.filter_by else (wanted, 1)
        sampled: list[Group] = []
        chosen: list[Group] = []
        rounds, waited = 0, 0.0
        while not sampled or (len(chosen) < enough and rounds < algorithm.filter_rounds):
            examples = take(self._inputs.train, self.progress.position, count, seed, self._inputs.epoch_length)
            groups, seconds = self.sample(examples, step, rounds * count, config.rollout.n, self._inputs.sampling)
            self._advance(count, count - len(groups))
            sampled += groups
            chosen += [group for group in groups if not algorithm.filter_by or group.varies_in(algorithm.filter_by)]
            rounds, waited = rounds + 1, waited + seconds
            if not sampled and rounds >= algorithm.filter_rounds:
                raise RunError(f"the reward failed on every group of step {step}, in {rounds} rounds")
        if len(chosen) < enough:
            log.warning(
                "step %d: %d rounds of dynamic sampling found only %d of %d groups", step, rounds, len(chosen), wanted
            )
        dropped = self.progress.dropped - before.dropped
        return StepBatch(sampled, (chosen or sampled)[:wanted], rounds, dropped, waited, self.progress)

    def _advance(self, used: int, dropped: int) -> None:
        self.progress = progress = Progress(self.progress.position + used, self.progress.dropped + dropped)
        if dropped and progress.dropped > self._allowance(progress.position):
            raise RunError(
                f"the reward has failed on {progress.dropped} of {progress.position} groups, over scoring.drop_rate"
            )

    def _allowance(self, groups: int) -> float:
        return self._config.scoring.drop_rate * max(groups, _LEAST_GROUPS_FOR_A_RATE)

    def _rewarded(self, group: Group, scores: list[Score], *, shaped: bool) -> Group:
        algorithm, rewards = self._config.algorithm, [score.total for score in scores]
        for at, rollout in enumerate(group.rollouts if shaped and algorithm.overlong_buffer else ()):
            penalty = overlong_shaping(
                len(rollout.response),
                rollout.sampling.max_new_tokens,
                algorithm.overlong_buffer,
                algorithm.overlong_penalty,
            )
            rewards[at] += penalty
            scores[at] = replace(scores[at], parts={**scores[at].parts, "overlong": penalty})
        return group._replace(scores=tuple(scores), rewards=tuple(rewards))
