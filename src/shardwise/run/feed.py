"""Decide which groups each step trains on, and keep the sampler as far ahead of the trainer as is allowed."""

import logging
from collections import Counter
from concurrent.futures import Future
from typing import NamedTuple

from shardwise.config.sections import Config
from shardwise.errors import RunError
from shardwise.rl.data.examples import Example
from shardwise.rl.workers.workers import Workers
from shardwise.run.groups import Group
from shardwise.run.inputs import Inputs
from shardwise.run.orders import Order
from shardwise.run.progress import Progress, open_stream
from shardwise.run.sampler import Sampler

log = logging.getLogger(__name__)


class StepBatch(NamedTuple):
    sampled: list[Group]
    chosen: list[Group]  # to train on
    rounds: int
    dropped: int
    waited: float  # seconds for rewards, after the generator had finished
    retired: dict[str, int]  # rows so far, by source


class _Coming(NamedTuple):
    example: Example
    ordered_in: int  # a step
    group: Future[Group | None]


class StepFeed:
    """Rows are ordered up to `rollout.ahead` steps early, and the oldest order is used first. That bounds staleness."""

    def __init__(self, config: Config, inputs: Inputs, sampler: Sampler, workers: Workers, progress: Progress) -> None:
        self._config, self._inputs, self._sampler, self._workers = config, inputs, sampler, workers
        algorithm, rollout = config.algorithm, config.rollout
        self._count = rollout.prompts  # in a round
        if algorithm.filter_by and algorithm.filter_prompts:
            self._count = algorithm.filter_prompts
        # Single replies that wait for a sync end in about their order, and keeping it makes a step's rows repeat.
        self._keeps_order = not inputs.has_agents and rollout.in_flight == "finish"
        self._stream = open_stream(inputs, progress)
        self._used, self._dropped = progress.position + len(progress.used_early), progress.dropped
        self._coming: list[_Coming] = []
        self._slots_taken: Counter[int] = Counter()  # by the step that they were ordered for

    @property
    def progress(self) -> Progress:
        """After the batches that have been taken."""
        return Progress(self._used, self._dropped, stream=self._stream.state(each.example for each in self._coming))

    def batch(self, step: int) -> StepBatch:
        """Wait for a step's groups. With dynamic sampling, take rounds of them until enough vary."""
        algorithm, wanted = self._config.algorithm, self._config.rollout.prompts
        enough = wanted if algorithm.filter_by else 1
        sampled: list[Group] = []
        chosen: list[Group] = []
        rounds, waited, dropped_before = 0, 0.0, self._dropped
        while len(chosen) < enough and rounds < algorithm.filter_rounds:
            groups = self._round(step)
            rounds += 1
            sampled += groups
            chosen += [group for group in groups if not algorithm.filter_by or group.varies_in(algorithm.filter_by)]
            if groups:
                waited += max(group.scored_at for group in groups) - max(group.sampled_at for group in groups)
        if not sampled:
            raise RunError(f"the reward or the agent failed on every group of step {step}, in {rounds} rounds")
        if len(chosen) < enough:
            log.warning(
                "step %d: %d rounds of dynamic sampling found only %d of %d groups", step, rounds, len(chosen), wanted
            )
        for group in sampled:
            passing = self._inputs.config_of(group.example).val.passing
            self._stream.note(group.example, solved=all(score.total >= passing for score in group.scores))
        dropped = self._dropped - dropped_before
        return StepBatch(sampled, (chosen or sampled)[:wanted], rounds, dropped, waited, self._stream.retired)

    def _round(self, step: int) -> list[Group]:
        """The next groups that are due, without those that were dropped."""
        last_step = min(step + self._config.rollout.ahead, self._inputs.steps)
        for for_step in range(step + len(self._coming) // self._count, last_step + 1):
            self._order(step, for_step)
        taken = self._wait_for_due()
        self._used += len(taken)
        ended = {each.group for each in taken}
        self._coming = [each for each in self._coming if each.group not in ended]
        groups = [group for each in taken if (group := each.group.result())]
        if len(groups) < len(taken):
            self._dropped += len(taken) - len(groups)
            self._sampler.check_drops(self._dropped, self._used)
        return groups

    def _order(self, step: int, for_step: int) -> None:
        examples = self._stream.take(self._count)
        first_slot = self._slots_taken[for_step]
        self._slots_taken[for_step] += self._count
        order = Order(examples, self._config.rollout.n, self._inputs.sampling, for_step - 1, for_step, first_slot)
        for example, group in zip(examples, self._sampler.start(order), strict=True):
            group.add_done_callback(self._workers.wake)
            self._coming.append(_Coming(example, step, group))

    def _wait_for_due(self) -> list[_Coming]:
        """A round's worth of the oldest order: those of its groups that end first."""
        due = [each for each in self._coming if each.ordered_in == self._coming[0].ordered_in]
        if self._keeps_order:
            due = due[: self._count]

        def ended() -> list[_Coming]:
            return [each for each in due if each.group.done()]

        def failed() -> list[_Coming]:
            return [each for each in ended() if each.group.exception()]

        self._workers.wait_until(lambda: len(ended()) >= self._count or bool(failed()))
        for each in failed():
            each.group.result()
        return ended()[: self._count]
