"""A run's checkpoints, on its disk or at `checkpoint.url`: which there are, when the next is due, and which to keep."""

import logging
import os
import re
import shutil
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from shardwise.config.sections import CheckpointSettings
from shardwise.errors import CheckpointError, ShardwiseError
from shardwise.journal.folder import RunFolder
from shardwise.journal.mirror import Mirror, read_link
from shardwise.weights.checkpoint import manifest
from shardwise.weights.checkpoint.places import Place, PlaceKind, Url, copy_object, place_of, store_failures

CHECKPOINTS = "checkpoints"  # in the run folder, or at its URL
PROVENANCE = "provenance"  # in a checkpoint's `extra`
_STEP, _CRITIC = "step", "critic"  # a checkpoint's folder is one of these, a hyphen and the step

log = logging.getLogger(__name__)


def on_disk(folder: Path, kind: str = _STEP) -> dict[int, Path]:
    """By step, oldest first. A folder gets such a name only once it is whole."""
    try:
        names = os.listdir(folder)  # noqa: PTH208  (`glob` takes an error for an empty folder, and the run would restart)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise CheckpointError(f"cannot read {folder}: {error.strerror}") from None
    return {step: folder / f"{kind}-{step}" for step in _steps_among(names, kind)}


def in_store(folder: Url) -> dict[int, Url]:
    """By step, oldest first. A folder there is a checkpoint only once it has a manifest."""
    with store_failures():
        names = [name.removesuffix(f"/{manifest.NAME}") for name in folder.objects()]
    return {step: folder / f"step-{step}" for step in _steps_among(names)}


def of_run(run: Place) -> dict[int, Place]:
    """By step, oldest first: of a run's URL, or of its folder and the `checkpoint.url` that it last had."""
    if isinstance(run, Url):
        return dict(in_store(run / CHECKPOINTS))
    link = read_link(run)
    remote = of_run(place_of(link.url, "checkpoint.url")) if link else {}
    return dict(sorted({**on_disk(run / CHECKPOINTS), **remote}.items()))


def has_checkpoints(settings: CheckpointSettings, run_dir: Path) -> bool:
    """Whether a run that starts now would resume."""
    if on_disk(run_dir / CHECKPOINTS):
        return True
    return bool(settings.url and of_run(place_of(settings.url, "checkpoint.url")))


def fetch_run_folder(settings: CheckpointSettings, run_dir: Path) -> None:
    """Bring the run folder from `checkpoint.url`, before anything reads it. Does nothing without a URL.

    This takes the folder's lock for a while, and changes nothing at the URL.
    """
    if not settings.url:
        return
    with store_failures():
        mirror = Mirror(settings.url, run_dir)
        mirror.refuse_foreign()
        if not (saved := in_store(mirror.root / CHECKPOINTS)):
            return
        mirror.refuse_another_folder()
        if _is_ahead_of_disk(saved, run_dir):
            folder = RunFolder(run_dir)
            try:
                mirror.fetch(folder)
            finally:
                folder.lock.release()


def open_checkpoints(folder: RunFolder, settings: CheckpointSettings) -> "Checkpoints":
    """The run's checkpoints. No save may be under way, and the folder must have its origin. This takes a URL over."""
    link = read_link(folder.path)
    if link and link.url != (settings.url or "").rstrip("/"):
        log.warning("checkpoint.url has changed, so the checkpoints of this folder at %s are not used", link.url)
    if settings.url:
        return _CheckpointsAtUrl(folder, settings, Mirror(settings.url, folder.path))
    return Checkpoints(folder, settings)


def critic_beside(checkpoint: str) -> str:
    """Where the critic that belongs to the checkpoint at this path or URL is kept."""
    location, _, step = checkpoint.rpartition(f"/{_STEP}-")
    return f"{location}/{_CRITIC}-{step}"


def _steps_among(names: Iterable[str], kind: str = _STEP) -> list[int]:
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(rf"{kind}-(\d+)", name)))


def _strays_among(critics: Iterable[int], kept: Collection[int]) -> list[int]:
    """The critics whose step is gone or never came. One after the newest step may belong to a save under way."""
    return [step for step in critics if step not in kept and step < max(kept, default=0)]


def _is_ahead_of_disk(steps: Iterable[int], run_dir: Path) -> bool:
    return max(steps, default=-1) >= max(on_disk(run_dir / CHECKPOINTS), default=0)


class Checkpoints:
    """In the run folder."""

    def __init__(self, folder: RunFolder, settings: CheckpointSettings) -> None:
        self._folder, self._settings = folder.path / CHECKPOINTS, settings
        self._saved_at = time.monotonic()
        self.location = str(self._folder)
        for leftover in (*self._folder.glob(f".{_STEP}-*"), *self._folder.glob(f".{_CRITIC}-*")):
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
        whole = on_disk(self._folder).keys()
        unwanted = self._unwanted(whole, best)
        self._prune_disk(unwanted, whole - set(unwanted))

    def set_aside(self, step: int) -> str:
        """Keep a damaged checkpoint where no resume will try it. Returns where that is."""
        aside = (self._folder / f"step-{step}").rename(_name_for_damaged(self._folder, step))
        if (critic := self._folder / f"{_CRITIC}-{step}").exists():
            critic.rename(aside / _CRITIC)
        return str(aside)

    def close(self) -> None:
        """Call this after the last save has ended."""

    def _unwanted(self, steps: Iterable[int], best: int | None) -> list[int]:
        older = sorted(steps)[: -self._settings.keep]
        return [step for step in older if not (self._settings.keep_best and step == best)]

    def _prune_disk(self, unwanted: Iterable[int], kept: Collection[int]) -> None:
        """A step goes before its critic, so that a kill leaves no step without one."""
        names = [f"{_STEP}-{step}" for step in unwanted]
        names += [f"{_CRITIC}-{step}" for step in _strays_among(on_disk(self._folder, _CRITIC), kept)]
        for name in names:
            shutil.rmtree((self._folder / name).rename(self._folder / f".{name}.old"))


class _CheckpointsAtUrl(Checkpoints):
    """Those on the disk, from before the run had a URL, count too."""

    def __init__(self, folder: RunFolder, settings: CheckpointSettings, mirror: Mirror) -> None:
        super().__init__(folder, settings)
        self._mirror, self._remote = mirror, mirror.root / CHECKPOINTS
        self.location = str(self._remote)
        self._saving: int | None = None
        with store_failures():
            mirror.take_over(folder)
            # An earlier start may yet finish a save. Its metrics would not be here, so that one must not count.
            self._steps = set(in_store(self._remote))
            if not self._steps:
                mirror.forget_earlier_start()
            elif _is_ahead_of_disk(self._steps, folder.path):
                mirror.fetch_records(folder)

    def existing(self) -> dict[int, str]:
        remote = {step: str(url) for step, url in in_store(self._remote).items() if step in self._steps}
        return dict(sorted((super().existing() | remote).items()))

    def before_save(self, step: int) -> None:
        """The run folder goes first, so that a checkpoint is never ahead of its metrics."""
        with store_failures():
            strays = in_store(self._remote).keys() - self._steps
            self._mirror.check_ours()
            for stray in strays:
                self._delete_from_store(stray)
            self._mirror.send()
        self._steps.add(step)
        self._saving = step

    def prune(self, best: int | None) -> None:
        """Also deletes the files of older saves that never finished."""
        with store_failures():
            folders = self._remote.store.children(self._remote.key).folders
            begun = set(_steps_among(folders))
            whole, local = in_store(self._remote).keys() & self._steps, on_disk(self._folder).keys()
            self._mirror.check_ours()
            unwanted = set(self._unwanted(whole | local, best))
            unfinished = {step for step in begun - whole if step < max(whole, default=0) and step != self._saving}
            for step in sorted((unwanted & whole) | unfinished):
                self._delete_from_store(step)
            kept = (whole | local) - unwanted
            for step in _strays_among(_steps_among(folders, _CRITIC), kept):
                self._delete_from_store(step, _CRITIC)
        self._prune_disk(unwanted & local, kept)

    def set_aside(self, step: int) -> str:
        if step not in in_store(self._remote):
            return super().set_aside(step)
        with store_failures():
            self._mirror.check_ours()
            aside = _name_for_damaged(self._remote, step)
            for kind, target in ((_STEP, aside), (_CRITIC, aside / _CRITIC)):
                damaged = self._remote / f"{kind}-{step}"
                for name, size in damaged.objects().items():
                    copy_object(damaged / name, size, target / name)
            self._mirror.check_ours()
            self._delete_from_store(step)
            self._delete_from_store(step, _CRITIC)
        return str(aside)

    def close(self) -> None:
        """Sends what was written since the last save. The checkpoints do not need that, so a failure only warns."""
        try:
            if self._saving is not None and self._mirror.is_ours():
                self._mirror.send()
        except ShardwiseError as error:
            log.warning("the run folder at %s is as it was at the last save: %s", self._mirror.root, error)

    def _delete_from_store(self, step: int, kind: str = _STEP) -> None:
        """The manifest goes first, so that a kill leaves no checkpoint that lacks a file."""
        folder = self._remote / f"{kind}-{step}"
        folder.store.delete([(folder / manifest.NAME).key])
        folder.store.delete_folder(folder.key)


def _name_for_damaged(folder: PlaceKind, step: int) -> PlaceKind:
    names = (folder / f"damaged-step-{step}{'-again' * count}" for count in range(20))
    return next(name for name in names if not name.exists())
