"""TensorBoard and Weights & Biases. A resume goes on in the same tracked run."""

import math
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardwise.config.sections import RunSettings
from shardwise.errors import RunError
from shardwise.journal.folder import Line, RunFolder
from shardwise.rl.workers.preemption import PreemptedError

_WANDB_ID = "wandb-id"


class Trackers:
    def __init__(self, folder: RunFolder, settings: RunSettings, described: dict[str, Any]) -> None:
        """`described` is the whole config, which a tracker shows beside the run."""
        self._folder, self._settings, self._described = folder, settings, described
        self._board: Any = None
        self._wandb: Any = None

    def begin_after(self, step: int) -> None:
        if "tensorboard" in self._settings.trackers:
            from torch.utils.tensorboard import SummaryWriter

            with self._writing("tensorboard"):
                if self._board:
                    self._board.close()
                self._board = SummaryWriter(self._folder.path / "tensorboard", purge_step=step + 1 if step else 0)
        if "wandb" in self._settings.trackers and self._wandb is None:
            with self._writing("wandb"):
                self._wandb = self._start_wandb(resuming=bool(step))

    def log(self, line: Line) -> None:
        finite = {key: value for key, value in line.items() if math.isfinite(value)}
        if self._board:
            with self._writing("tensorboard"):
                for key in finite.keys() - {"step"}:
                    self._board.add_scalar(key, finite[key], line["step"])
                self._board.flush()
        if self._wandb:
            with self._writing("wandb"):
                self._wandb.log(finite)

    def close(self, ending: BaseException | None = None) -> None:
        """`ending` is what stopped the run early, if anything did."""
        try:
            if self._board:
                with self._writing("tensorboard"):
                    self._board.close()
        finally:
            if self._wandb:
                with self._writing("wandb"):
                    if isinstance(ending, PreemptedError):
                        self._wandb.mark_preempting()
                    self._wandb.finish(exit_code=0 if ending is None else 1)

    @contextmanager
    def _writing(self, tracker: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            path = error.filename or self._folder.path / tracker
            raise RunError(f"run.trackers: cannot write {os.fsdecode(path)}: {error.strerror or error}") from None

    def _start_wandb(self, *, resuming: bool) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        folder, settings = self._folder, self._settings
        if not (resuming and (folder.path / _WANDB_ID).exists()):
            folder.write(_WANDB_ID, secrets.token_hex(8))
        try:
            run = wandb.init(
                project=settings.project,
                name=settings.name or folder.path.name,
                id=(folder.path / _WANDB_ID).read_text().strip(),
                resume="allow",
                dir=folder.path,
                config=self._described,
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            raise RunError(f"run.trackers: Weights & Biases did not start: {error}") from None
        run.define_metric("*", step_metric="step")  # its own counter could not go back to a checkpoint's step
        return run
