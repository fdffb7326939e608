"""A run's checkpoints: which there are, when the next is due, and which to keep."""

import os
import re
import shutil
import time
from pathlib import Path

from shardwise.config.sections import CheckpointSettings
from shardwise.errors import CheckpointError
from shardwise.journal.folder import RunFolder

CHECKPOINTS = "checkpoints"  # in the run folder
PROVENANCE = "provenance"  # in a checkpoint's `extra`
_NAME = re.compile(r"step-(\d+)")


def on_disk(folder: Path) -> dict[int, Path]:
    """By step, oldest first. A folder gets such a name only once it is whole."""
    try:
        names = os.listdir(folder)  # noqa: PTH208  (`glob` takes an error for an empty folder, and the run would restart)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise CheckpointError(f"cannot read {folder}: {error.strerror}") from None
    found = {int(match[1]): folder / name for name in names if (match := _NAME.fullmatch(name))}
    return dict(sorted(found.items()))


def fetch_run_folder(settings: CheckpointSettings, run_dir: Path) -> None:
    """Bring the run folder from `checkpoint.url`, before anything reads it. Does nothing without a URL."""


def has_checkpoints(settings: CheckpointSettings, run_dir: Path) -> bool:
    """Whether a run that starts now would resume."""
    return bool(on_disk(run_dir / CHECKPOINTS))


def open_checkpoints(folder: RunFolder, settings: CheckpointSettings) -> "Checkpoints":
    """The run's checkpoints, without what a killed save left behind. No save may be under way."""
    return Checkpoints(folder, settings)


class Checkpoints:
    def __init__(self, folder: RunFolder, settings: CheckpointSettings) -> None:
        self._folder, self._settings = folder.path / CHECKPOINTS, settings
        self._saved_at = time.monotonic()
        self.location = str(self._folder)
        for leftover in self._folder.glob(".step-*"):
            shutil.rmtree(leftover)

    def existing(self) -> dict[int, str]:
        """By step, oldest first."""
        return {step: str(path) for step, path in on_disk(self._folder).items()}

    def path(self, step: int) -> str:
        return f"{self.location}/step-{step}"

    def is_due(self, step: int, last_step: int, best: int | None) -> bool:
        every, minutes = self._settings.every, self._settings.minutes
        return (
            step == last_step
            or (every > 0 and step % every == 0)
            or (minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes)
            or (self._settings.keep_best and step == best)
        )

    def before_save(self, step: int) -> None:
        """Call this once the step's metrics are written, just before the trainer saves."""

    def note_saved(self) -> None:
        self._saved_at = time.monotonic()

    def prune(self, best: int | None) -> None:
        """Delete all but those to keep. Only whole ones count, so a save under way costs no older checkpoint."""
        for step, path in list(on_disk(self._folder).items())[: -self._settings.keep]:
            if not (self._settings.keep_best and step == best):
                shutil.rmtree(path.rename(path.with_name(f".{path.name}.old")))

    def set_aside(self, step: int) -> str:
        """Keep a damaged checkpoint where no resume will try it. Returns where that is."""
        path = Path(self.path(step))
        names = (path.with_name(f"damaged-{path.name}{'-again' * count}") for count in range(20))
        return str(path.rename(next(name for name in names if not name.exists())))

    def close(self) -> None:
        """Call this after the last save has ended."""
