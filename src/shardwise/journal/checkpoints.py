"""A run's checkpoints: which there are, when the next is due, and which to keep."""

import os
import re
import shutil
import time
from pathlib import Path

from shardwise.config.sections import CheckpointSettings
from shardwise.errors import CheckpointError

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


class Checkpoints:
    def __init__(self, folder: Path, settings: CheckpointSettings, last_step: int) -> None:
        self.folder, self._settings, self._last_step = folder, settings, last_step
        self._saved_at = time.monotonic()
        for leftover in folder.glob(".step-*"):
            shutil.rmtree(leftover)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def is_due(self, step: int, best: int | None) -> bool:
        every, minutes = self._settings.every, self._settings.minutes
        return (
            step == self._last_step
            or (every > 0 and step % every == 0)
            or (minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes)
            or (self._settings.keep_best and step == best)
        )

    def note_saved(self) -> None:
        self._saved_at = time.monotonic()

    def prune(self, best: int | None) -> None:
        """From what is on disk, so a save that is still under way costs no older checkpoint."""
        for step, path in list(on_disk(self.folder).items())[: -self._settings.keep]:
            if not (self._settings.keep_best and step == best):
                shutil.rmtree(path.rename(path.with_name(f".{path.name}.old")))

    def set_aside(self, path: Path) -> Path:
        names = (path.with_name(f"damaged-{path.name}{'-again' * count}") for count in range(20))
        return path.rename(next(name for name in names if not name.exists()))
