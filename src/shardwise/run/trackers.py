"""TensorBoard and Weights & Biases. A resume goes on in the same tracked run."""

import math
import os
import secrets
from typing import Any

from shardwise.errors import RunError
from shardwise.run import schema
from shardwise.run.config import Config
from shardwise.run.folder import Line, RunFolder

_WANDB_ID = "wandb-id"


class Trackers:
    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._folder, self._config = folder, config
        self._board: Any = None
        self._wandb: Any = None

    def begin_after(self, step: int) -> None:
        if "tensorboard" in self._config.run.trackers:
            from torch.utils.tensorboard import SummaryWriter

            if self._board:
                self._board.close()
            self._board = SummaryWriter(self._folder.path / "tensorboard", purge_step=step + 1 if step else 0)
        if "wandb" in self._config.run.trackers and self._wandb is None:
            self._wandb = self._start_wandb(resuming=bool(step))

    def log(self, line: Line) -> None:
        finite = {key: value for key, value in line.items() if math.isfinite(value)}
        if self._board:
            for key in finite.keys() - {"step"}:
                self._board.add_scalar(key, finite[key], line["step"])
            self._board.flush()
        if self._wandb:
            self._wandb.log(finite)

    def close(self) -> None:
        if self._board:
            self._board.close()
        if self._wandb:
            self._wandb.finish()

    def _start_wandb(self, *, resuming: bool) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        folder, settings = self._folder, self._config.run
        if not (resuming and (folder.path / _WANDB_ID).exists()):
            folder.write(_WANDB_ID, secrets.token_hex(8))
        try:
            run = wandb.init(
                project=settings.project,
                name=settings.name or folder.path.name,
                id=(folder.path / _WANDB_ID).read_text().strip(),
                resume="allow",
                dir=folder.path,
                config=schema.nest(schema.flatten(self._config)),
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            raise RunError(f"run.trackers: Weights & Biases did not start: {error}") from None
        run.define_metric("*", step_metric="step")  # its own counter could not go back to a checkpoint's step
        return run
