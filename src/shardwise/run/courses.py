"""What a step learns from: sampled groups and their rewards, or in SFT the rows themselves."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Protocol, TypeVar

from shardwise.journal.journal import Journal
from shardwise.rl.algorithms.advantages import Estimator
from shardwise.run import figures, sft
from shardwise.run.credit import Credit, assign_credit, consults_models, teachers_figures
from shardwise.run.feed import StepBatch, StepFeed
from shardwise.run.inputs import Inputs
from shardwise.run.progress import Progress, open_stream
from shardwise.run.refit import Timed
from shardwise.run.session import BaseSession
from shardwise.run.update import Groups, UpdateResult, update_critic, update_policy

OfGroup = TypeVar("OfGroup")
Update = Callable[[float], UpdateResult]
"""Changes the weights, at a learning rate."""


class Course(Protocol):
    @property
    def progress(self) -> Progress:
        """After the steps that have been prepared."""

    def prepare(self, step: int) -> Update:
        """Gather what the step trains on."""

    def validate(self, step: int) -> dict[str, float]:
        """The figures of `data.val`."""


class Reinforcement:
    """Samples groups, and moves the policy towards the better episodes of each."""

    def __init__(
        self,
        session: BaseSession,
        inputs: Inputs,
        estimator: Estimator,
        journal: Journal,
        phase: Timed,
        progress: Progress,
    ) -> None:
        self._session, self._config, self._estimator = session, inputs.config, estimator
        self._journal, self._phase, self._team = journal, phase, session.team
        self._inputs = inputs
        self._feed = StepFeed(inputs.config, inputs, self._team.sampler, self._team.workers, progress)

    @property
    def progress(self) -> Progress:
        return self._feed.progress

    def prepare(self, step: int) -> Update:
        with self._phase("generate"):
            batch = self._feed.batch(step)
        self._journal.divide("generate", "score", batch.waited)
        self._journal.add(figures.training_figures(batch.sampled, self._inputs) | self._figures_of_the_batch(batch))
        with self._phase("advantages") if consults_models(self._config) else nullcontext():
            credit = assign_credit(self._session, batch.chosen, self._estimator, self._config)
        self._journal.add(credit.metrics)
        advantages, values = _of_sampled(batch, credit.advantages), _of_sampled(batch, credit.values)
        records = partial(figures.records, batch.sampled, advantages, values)
        self._journal.add_samples(step, records, self._session.tokenizer.decode)
        groups = [group.trajectories for group in batch.chosen]
        return partial(self._update, step, groups, credit)

    def validate(self, step: int) -> dict[str, float]:
        groups = self._team.workers.wait(self._team.sampler.validate(step))
        self._journal.folder.write_lines(f"samples/val-{step}.jsonl", figures.records(groups))
        found = figures.validation_figures(groups, self._inputs)
        return found | teachers_figures(self._session, groups) if self._config.teacher.path else found

    def _update(self, step: int, groups: Groups, credit: Credit, lr: float) -> UpdateResult:
        """Train the critic, if there is one, and after its warm-up the policy."""
        session, config, results = self._session, self._config, []
        if credit.returns:
            critic_lr = config.critic_optim.lr_at(step, self._inputs.steps)
            results.append(update_critic(session, groups, credit.values, credit.returns, config, critic_lr))
        if step > config.critic.warmup:
            results.append(update_policy(session, groups, credit.advantages, config, lr))
        metrics = {name: value for result in results for name, value in result.metrics.items()}
        return UpdateResult(metrics, sum(result.skipped_updates for result in results))

    def _figures_of_the_batch(self, batch: StepBatch) -> dict[str, float]:
        found: dict[str, float] = {}
        if self._config.rollout.ahead:
            newest = self._session.version
            versions = [each.version for group in batch.chosen for each in group.trajectories]
            found["staleness"] = newest - min((each for each in versions if each is not None), default=newest)
        if self._config.algorithm.filter_by:
            found["groups/rounds"] = batch.rounds
            found["groups/sampled"] = len(batch.sampled)
            found["groups/trained"] = len(batch.chosen)
        if self._config.scoring.drop_rate:
            found["groups/dropped"] = batch.dropped
        if self._config.data.retire_after:
            found |= figures.retirement_figures(batch.retired)
        return found


def _of_sampled(batch: StepBatch, of_chosen: Sequence[OfGroup]) -> list[OfGroup | None]:
    """From something for each group that is trained on, or for none, the same for each sampled group or None."""
    by_group = dict(zip(map(id, batch.chosen), of_chosen, strict=False))
    return [by_group.get(id(group)) for group in batch.sampled]


class Supervised:
    """Trains on the rows' own replies."""

    def __init__(self, session: BaseSession, inputs: Inputs, progress: Progress) -> None:
        self._session, self._inputs, self.progress = session, inputs, progress
        self._stream = open_stream(inputs, progress)

    def prepare(self, step: int) -> Update:
        examples = self._stream.take(self._inputs.rows_a_step)
        self.progress = Progress(self.progress.position + len(examples), stream=self._stream.state())
        return partial(sft.train_step, self._session, self._inputs, examples)

    def validate(self, step: int) -> dict[str, float]:
        return sft.validation_figures(self._session, self._inputs)
