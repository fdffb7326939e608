"""What each phase of the loop does."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from shardwise.data import prompts
from shardwise.data.examples import Example
from shardwise.data.rollout import Request, Sample, Sampling, sample_seed
from shardwise.errors import CheckpointError, RunError
from shardwise.run import experience
from shardwise.run.checkpoints import Checkpoints, on_disk
from shardwise.run.config import Config
from shardwise.run.experience import Group
from shardwise.run.inputs import Inputs
from shardwise.run.journal import Journal
from shardwise.run.launch.workers import Workers
from shardwise.run.preemption import Preemption
from shardwise.run.roles import Generator, Scorer, Trainer

_MOST_SKIPPED_STEPS = 5

log = logging.getLogger(__name__)


@dataclass
class Run:
    config: Config
    inputs: Inputs
    journal: Journal
    checkpoints: Checkpoints
    preemption: Preemption
    workers: Workers
    trainer: Trainer
    generator: Generator
    scorer: Scorer

    finished: int = 0  # the step that the trainer's state belongs to
    saved: int = 0
    position: int = 0  # prompts used by the finished steps
    skipped_in_a_row: int = 0

    @property
    def steps(self) -> int:
        return self.config.run.steps

    def restore(self) -> int:
        """Fill the trainer from the newest whole checkpoint, or else from the model's files."""
        self.trainer.build()
        damaged = []
        for step, path in reversed(on_disk(self.checkpoints.folder).items()):
            extra = self.trainer.restore(path)
            if not isinstance(extra, str):
                self.finished, self.saved, self.position = step, step, extra["position"]
                log.info("resuming from %s", path)
                break
            log.warning("%s; falling back to the checkpoint before it", extra)
            damaged.append(path)
        else:
            if damaged:
                raise CheckpointError(f"no checkpoint is whole; remove {self.checkpoints.folder} to start again")
            self.trainer.load()
        for path in damaged:
            log.warning("%s is kept as %s", path.name, self.checkpoints.set_aside(path).name)
        self.journal.begin_after(self.finished)
        self.generator.subscribe(self.trainer.publish())
        return self.finished

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        """A step whose update went through gets its line, even if it is then pre-empted."""
        self.preemption.check()
        first = self.journal.lines_written == 0
        with self.journal.line(step, keep=lambda: self.finished == step):
            yield
        if first:
            snapshot = self.workers.snapshot_memory()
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

    def sample(self, step: int, version: int) -> list[Group]:
        seed = self.config.run.seed if self.config.data.shuffle else None
        examples = prompts.take(self.inputs.train, self.position, self.config.rollout.prompts, seed)
        return self._generate(examples, step, self.config.rollout.n, self.inputs.sampling, version)

    def score(self, groups: list[Group]) -> list[Group]:
        completions = [(each.example, self.inputs.completion(rollout)) for each in groups for rollout in each.rollouts]
        rewards = iter(self.scorer.score(completions))
        return [group._replace(rewards=tuple(next(rewards) for _ in group.rollouts)) for group in groups]

    def record(self, step: int, groups: list[Group]) -> None:
        self.journal.add(experience.figures(groups))
        self.journal.folder.write_lines(f"samples/step-{step}.jsonl", experience.records(groups, self.inputs))

    def update(self, step: int, samples: list[list[Sample]]) -> None:
        lr = self.config.optim.lr_at(step, self.steps)
        result = self.trainer.step(samples, lr)
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if result.skipped_updates else 0
        if result.skipped_updates:
            log.warning("step %d: a gradient was not finite, so it was not applied", step)
        if self.skipped_in_a_row >= _MOST_SKIPPED_STEPS:
            raise RunError(f"the gradient was not finite in {_MOST_SKIPPED_STEPS} steps in a row")
        self.journal.add({**result.metrics, "lr": lr, "skipped_updates": result.skipped_updates})
        self.position += len(samples)

    def sync(self, version: int) -> None:
        pulled = self.workers.collect([*self.generator.submit_pull(version), *self.trainer.submit_push(version)])
        self.journal.add({"sync/bytes": sum(filter(None, pulled))})
        self.finished = version

    def validate_if_due(self, step: int) -> None:
        settings = self.config.val
        due = step in (0, self.steps) or (settings.every and step % settings.every == 0)
        if not (self.inputs.val and due) or step in self.journal.validated:
            return
        with self.phase("validate"):
            sampling = replace(self.inputs.sampling, temperature=settings.temperature)
            groups = self.score(self._generate(self.inputs.val, None, settings.n, sampling, step))
        self.journal.folder.write_lines(f"samples/val-{step}.jsonl", experience.records(groups, self.inputs))
        self.journal.add_validation(step, experience.figures(groups))

    def save_if_due(self, step: int) -> None:
        if self.checkpoints.is_due(step, self.journal.best_step):
            self.save(background=self.config.checkpoint.background)

    def save(self, *, background: bool = False) -> None:
        """Save the last finished step. Without `background`, also wait for an earlier save."""
        with self.preemption.deferred(), self.journal.timed("save"):
            self.journal.folder.lock.check()
            if self.saved < self.finished:
                extra = {"step": self.finished, "position": self.position}
                self.trainer.save(self.checkpoints.path(self.finished), extra, background=background)
                self.saved = self.finished
                self.checkpoints.note_saved()
            if not background:
                self.trainer.finish_saving()
            self.checkpoints.prune(self.journal.best_step)

    def _generate(
        self, examples: list[Example], step: int | None, n: int, sampling: Sampling, version: int
    ) -> list[Group]:
        requests = [
            Request(tuple(tokens), tuple(sample_seed(self.config.run.seed, step, slot, place) for place in range(n)))
            for slot, tokens in enumerate(self.inputs.renderer.tokens(examples))
        ]
        rollouts = self.generator.collect(self.generator.submit(requests, sampling, version))
        return list(map(Group, examples, rollouts))
