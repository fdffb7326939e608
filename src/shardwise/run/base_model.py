"""Let a run's folder, a checkpoint, or a model in a store serve as `model.path`.

It is written out once, as a model folder inside the new run's own folder. Everything else reads that like any
other model, and the new run needs nothing more of the earlier one.
"""

import functools
import logging
import os
import shutil
import tempfile
from pathlib import Path

import msgspec

from shardwise.base.sizes import parse_budget
from shardwise.config.paths import BASE_MODEL
from shardwise.config.sections import Config
from shardwise.errors import InputError, listed
from shardwise.journal.checkpoints import of_run
from shardwise.journal.folder import ORIGIN, RunFolder
from shardwise.run import fingerprints
from shardwise.weights.checkpoint import manifest
from shardwise.weights.checkpoint.assets import files_in_store
from shardwise.weights.checkpoint.places import Place, Url, download, for_each_file, place_of, store_failures
from shardwise.weights.store import Revision, is_url

_SOURCE = ".source"  # in the model folder; hidden, so that it is not taken for one of the model's files

log = logging.getLogger(__name__)


class _Source(msgspec.Struct, frozen=True):
    """What a model folder was made from."""

    path: str  # `model.path`, as it was then
    checkpoint: str  # or the URL of a model's folder
    files: list[manifest.FileRecord]  # the checkpoint's, with their checksums
    revisions: list[Revision | None] = []  # of the files of a model's folder

    def is_named_by(self, path: str) -> bool:
        """A relative path is made absolute only while something is there."""
        if path == self.path or is_url(path):
            return path == self.path
        ending = os.path.normpath(os.path.expanduser(path)).lstrip("./")  # noqa: PTH111  (pathlib raises on an unknown user)
        return not Path(path).exists() and os.path.normpath(self.path).endswith(f"/{ending}")


def checkpoint_at(path: Place) -> Place | None:
    """The checkpoint that a path names: itself, or a run's newest. None if it is neither, or is a model's folder."""
    if (path / "config.json").exists():
        return None
    if (path / ORIGIN).exists():
        saved = of_run(path)
        if not saved:
            raise InputError(f"the run {path} has no checkpoint yet")
        return saved[max(saved)]
    return path if manifest.is_checkpoint(path) else None


def is_kept(config: Config, folder: Path) -> bool:
    """Whether a model folder is the one that this module made for the config's run."""
    return folder == Path(config.run.dir, BASE_MODEL).absolute() and (folder / _SOURCE).exists()


def made_from(folder: Path) -> str | None:
    """The checkpoint or URL that a model folder was made from, if this module made it."""
    source = _read_source(folder)
    return source.checkpoint if source else None


def locate(config: Config, began_with: dict[str, str] | None, *, weights: bool, scratch: Path | None) -> Path | None:
    """The model folder that stands for `model.path`; None if that names no run, checkpoint or URL.

    Args:
        began_with: for a resume, the fingerprints of the run's model.
        weights: without them, a folder that has to be made is a temporary one with only the other files.
        scratch: where to make the folder, if `run.dir` must be left alone.
    """
    path, kept = config.model.path, Path(config.run.dir, BASE_MODEL).absolute()
    before = _read_source(kept)
    is_gone = not is_url(path) and not Path(path).exists()
    if before and before.is_named_by(path) and (began_with is not None or is_gone):
        log.info("the model is %s, which was made from %s", kept, before.checkpoint)
        return kept
    source = _find_source(path)
    if source is None:
        return None
    if config.model.revision:
        raise InputError(f"model.revision is for a model on the hub, and {path} is a folder")
    if before == source:
        return kept

    if scratch or not weights:
        folder = Path(tempfile.mkdtemp(dir=scratch or _temporary_folder().name), BASE_MODEL)
        _write(config, source, folder, None, weights=weights)
        return folder
    if kept.exists() and not before:
        raise InputError(f"run.dir: a run that starts from {path} would overwrite {kept}")
    lock = RunFolder(kept.parent).lock
    try:
        _write(config, source, kept, began_with, weights=True)
    finally:
        lock.release()
    return kept


def _find_source(path: str) -> _Source | None:
    place = place_of(path, "model.path") if is_url(path) else Path(path)
    with store_failures():
        if checkpoint := checkpoint_at(place):
            return _Source(path, str(checkpoint), manifest.read(checkpoint).files)
        if not isinstance(place, Url):
            return None
        if not (place / "config.json").is_file():
            raise InputError(f"model.path: there is no model, run or checkpoint at {place}")
        files = [place / name for name in sorted(files_in_store(place, weights=True))]
        return _Source(path, str(place), [], for_each_file(lambda file: file.store.revision(file.key), files))


def _write(config: Config, source: _Source, out: Path, began_with: dict[str, str] | None, *, weights: bool) -> None:
    """Make the model folder, all or nothing. An earlier one is replaced only once the new one is whole."""
    from shardwise.run.export import export_as_model
    from shardwise.weights.checkpoint.export import new_folder

    if weights:
        log.info("starting from %s, which is written out as the model %s", source.checkpoint, out)
    with new_folder(out) as folder:
        place, trained = place_of(source.checkpoint, "model.path"), None
        if isinstance(place, Url) and source.revisions:
            with store_failures():
                download(place, files_in_store(place, weights=weights), folder)
        else:
            trained = export_as_model(place, folder, parse_budget(config.sync.budget), weights=weights)
        if began_with is not None:
            _refuse_another_model(config, source, began_with, folder)
        (folder / _SOURCE).write_bytes(msgspec.json.encode(source))
        shutil.rmtree(out, ignore_errors=True)
    if trained and (others := trained.prompting_unlike(config)):
        log.warning("%s was trained with %s, which this config does not have", source.path, listed(others))


def _refuse_another_model(config: Config, source: _Source, began_with: dict[str, str], folder: Path) -> None:
    now = fingerprints.of_model(folder) | fingerprints.of_nested_files(folder)
    if fingerprints.differences(began_with, now):
        raise InputError(
            f"{config.run.dir} cannot be resumed, because it began with another model than {source.checkpoint}. "
            "Put model.path back, or choose another run.dir"
        )


def _read_source(folder: Path) -> _Source | None:
    try:
        return msgspec.json.decode((folder / _SOURCE).read_bytes(), type=_Source)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except msgspec.DecodeError as error:
        raise InputError(f"{folder / _SOURCE} is damaged: {error}") from None


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """It is removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="shardwise-")
