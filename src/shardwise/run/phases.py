"""What each phase of the loop does: a session's calls, with their metrics, checkpoints and pre-emption."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import msgspec

from shardwise.errors import RunError
from shardwise.journal.journal import Journal
from shardwise.rl.algorithms.advantages import Estimator
from shardwise.rl.workers.preemption import Preemption
from shardwise.run.courses import Course, Reinforcement, Supervised, Update
from shardwise.run.progress import Progress
from shardwise.run.session import BaseSession
from shardwise.run.workplace import Workplace

_MOST_SKIPPED_STEPS = 5

log = logging.getLogger(__name__)


class Run:
    course: Course  # once it is restored

    def __init__(
        self, workplace: Workplace, session: BaseSession, estimator: Estimator, journal: Journal, preemption: Preemption
    ) -> None:
        self._config, self._inputs, self._checkpoints = workplace.config, workplace.inputs, workplace.checkpoints
        self._session, self._estimator, self._journal, self._preemption = session, estimator, journal, preemption
        self.steps = workplace.inputs.steps
        self.finished = 0  # the step that the trainer's state belongs to
        self._progress = Progress()  # of the finished steps
        self._skipped_in_a_row = 0

    def restore(self) -> int:
        """Give the trainer and the generator the newest checkpoint's weights, or the model's. Returns their step."""
        session = self._session
        self._progress = msgspec.convert(session.restore() or {}, Progress)
        self.finished = session.step
        self._journal.begin_after(self.finished)
        if self._inputs.samples:
            self.course = Reinforcement(
                session, self._inputs, self._estimator, self._journal, self.phase, self._progress
            )
        else:
            self.course = Supervised(session, self._inputs, self._progress)
        return self.finished

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        """Collects a step's line of metrics. One whose update went through gets it, even if it is then pre-empted."""
        self._preemption.check()
        first = self._journal.lines_written == 0
        with self._journal.line(step, keep=lambda: self.finished == step):
            yield
        if first:
            snapshot = self._session.team.snapshot_memory()
            if self._config.run.memory_snapshot:
                self._journal.folder.write("memory.txt", snapshot + "\n")
                log.info("%s", snapshot)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._preemption.check()
        with self._journal.timed(name):
            yield

    def uninterrupted(self) -> AbstractContextManager[None]:
        self._preemption.check()
        return self._preemption.deferred()

    def apply(self, step: int, update: Update) -> None:
        lr = self._config.optim.lr_at(step, self.steps)
        with self._session.team.training(updates=True):
            result = update(lr)
        if result.skipped_updates:
            log.warning("step %d: a gradient was not finite, so it was not applied", step)
            self._skipped_in_a_row += 1
        else:
            self._skipped_in_a_row = 0
        if self._skipped_in_a_row >= _MOST_SKIPPED_STEPS:
            raise RunError(f"the gradient was not finite in {_MOST_SKIPPED_STEPS} steps in a row")
        self._journal.add({**result.metrics, "lr": lr, "skipped_updates": result.skipped_updates})

    def sync(self, step: int) -> None:
        """Hand the step's weights to the generator, which finishes the step."""
        self._session.sync()
        if self._inputs.samples:
            self._journal.add({"sync/bytes": self._session.team.sampling.refit.pulled.bytes})
        self.finished, self._progress = step, self.course.progress

    def validate_if_due(self, step: int) -> None:
        if self._is_validation_due(step):
            with self.phase("validate"):
                figures = self.course.validate(step)
            self._journal.add_validation(step, figures)

    def save_if_due(self, step: int) -> None:
        if self._checkpoints.is_due(step, self.steps, self._journal.best_step):
            self.save(background=self._config.checkpoint.background)

    def save(self, *, background: bool = False) -> None:
        """Save the last finished step. Without `background`, also wait for an earlier save."""
        with self._preemption.deferred(), self._journal.timed("save"):
            if self._session.step < self.finished:
                extra = {"step": self.finished, **msgspec.to_builtins(self._progress)}
                self._session.begin_saving(self.finished, extra, background=background)
            if not background:
                self._session.team.trainer.finish_saving()
            self._checkpoints.prune(self._journal.best_step)

    def _is_validation_due(self, step: int) -> bool:
        settings = self._config.val
        if not self._inputs.val or step in self._journal.validated:
            return False
        if step == 0:
            return settings.at_start
        return step == self.steps or bool(settings.every and step % settings.every == 0)
