"""What each phase of the loop does."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import msgspec

from shardwise.config.sections import Config
from shardwise.errors import CheckpointError, RunError
from shardwise.journal.checkpoints import PROVENANCE, Checkpoints, on_disk
from shardwise.journal.journal import Journal
from shardwise.rl.algorithms.advantages import Estimator
from shardwise.rl.records.rollout import Sample
from shardwise.rl.workers.preemption import Preemption
from shardwise.run import experience
from shardwise.run.inputs import Inputs
from shardwise.run.origin import Provenance
from shardwise.run.sampler import Progress, StepBatch
from shardwise.run.team import Team

_MOST_SKIPPED_STEPS = 5

log = logging.getLogger(__name__)


@dataclass
class Run:
    config: Config
    inputs: Inputs
    estimator: Estimator
    journal: Journal
    checkpoints: Checkpoints
    preemption: Preemption
    team: Team
    provenance: Provenance

    finished: int = 0  # the step that the trainer's state belongs to
    saved: int = 0
    progress: Progress = field(default_factory=Progress)  # of the finished steps
    skipped_in_a_row: int = 0

    @property
    def steps(self) -> int:
        return self.inputs.steps

    def restore(self) -> int:
        """Fill the trainer from the newest whole checkpoint, or else from the model's files."""
        self.team.build()
        damaged = []
        for step, path in reversed(on_disk(self.checkpoints.folder).items()):
            extra = self.team.trainer.restore(path)
            if not isinstance(extra, str):
                self.finished = self.saved = step
                self.team.sampler.progress = self.progress = msgspec.convert(extra, Progress)
                log.info("resuming from %s", path)
                break
            log.warning("%s; falling back to the checkpoint before it", extra)
            damaged.append(path)
        else:
            if damaged:
                raise CheckpointError(f"no checkpoint is whole; remove {self.checkpoints.folder} to start again")
            self.team.trainer.load()
        for path in damaged:
            log.warning("%s is kept as %s", path.name, self.checkpoints.set_aside(path).name)
        self.journal.begin_after(self.finished)
        return self.finished

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        """A step whose update went through gets its line, even if it is then pre-empted."""
        self.preemption.check()
        first = self.journal.lines_written == 0
        with self.journal.line(step, keep=lambda: self.finished == step):
            yield
        self.team.refit.note_progress()
        if first:
            snapshot = self.team.snapshot_memory()
            if self.config.run.memory_snapshot:
                self.journal.folder.write("memory.txt", snapshot + "\n")
                log.info("%s", snapshot)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.preemption.check()
        with self.journal.timed(name):
            yield

    def uninterrupted(self) -> AbstractContextManager[None]:
        self.preemption.check()
        return self.preemption.deferred()

    def sample(self, step: int) -> StepBatch:
        return self.team.sampler.batch(step)

    def record(self, step: int, batch: StepBatch) -> None:
        figures = experience.figures(batch.sampled)
        if self.config.rollout.ahead:
            figures["staleness"] = step - 1 - min(group.rollouts[0].version for group in batch.chosen)
        if self.config.algorithm.filter_by:
            figures |= {
                "groups/rounds": batch.rounds,
                "groups/sampled": len(batch.sampled),
                "groups/trained": len(batch.chosen),
            }
        if self.config.scoring.drop_rate:
            figures["groups/dropped"] = batch.dropped
        self.journal.add(figures)
        self.journal.divide("generate", "score", batch.waited)
        self.journal.add_samples(step, experience.records(batch.sampled))

    def with_advantages(self, batch: StepBatch) -> list[list[Sample]]:
        return experience.with_advantages(batch.chosen, self.estimator)

    def update(self, step: int, batch: StepBatch, samples: list[list[Sample]]) -> None:
        self.team.refit.to_training()
        lr = self.config.optim.lr_at(step, self.steps)
        result = self.team.trainer.step(samples, experience.images_of(batch.chosen), lr)
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if result.skipped_updates else 0
        if result.skipped_updates:
            log.warning("step %d: a gradient was not finite, so it was not applied", step)
        if self.skipped_in_a_row >= _MOST_SKIPPED_STEPS:
            raise RunError(f"the gradient was not finite in {_MOST_SKIPPED_STEPS} steps in a row")
        self.journal.add({**result.metrics, "lr": lr, "skipped_updates": result.skipped_updates})
        self.progress = batch.progress

    def sync(self, version: int) -> None:
        self.team.refit.publish(version)
        self.journal.add({"sync/bytes": self.team.refit.pulled.bytes})
        self.finished = version

    def validate_if_due(self, step: int) -> None:
        settings = self.config.val
        due = (step == self.steps or (settings.every and step % settings.every == 0)) if step else settings.at_start
        if not (self.inputs.val and due) or step in self.journal.validated:
            return
        with self.phase("validate"):
            groups = self.team.sampler.validate()
        self.journal.folder.write_lines(f"samples/val-{step}.jsonl", experience.records(groups))
        self.journal.add_validation(
            step, experience.figures(groups) | experience.figures_by_source(groups, settings.passing)
        )

    def save_if_due(self, step: int) -> None:
        if self.checkpoints.is_due(step, self.journal.best_step):
            self.save(background=self.config.checkpoint.background)

    def save(self, *, background: bool = False) -> None:
        """Save the last finished step. Without `background`, also wait for an earlier save."""
        trainer = self.team.trainer
        with self.preemption.deferred(), self.journal.timed("save"):
            self.journal.folder.lock.check()
            if self.saved < self.finished:
                self.team.refit.to_training()
                extra = {"step": self.finished, **msgspec.structs.asdict(self.progress)}
                provenance = msgspec.structs.replace(self.provenance, compute_dtype=trainer.compute_dtype())
                extra[PROVENANCE] = msgspec.to_builtins(provenance)
                trainer.save(self.checkpoints.path(self.finished), extra, background=background)
                self.saved = self.finished
                self.checkpoints.note_saved()
            if not background:
                trainer.finish_saving()
            self.checkpoints.prune(self.journal.best_step)
