"""Make a written checkpoint visible in one step, so that a crash leaves the old one or the new."""

import logging
import os
import shutil
from pathlib import Path

from shardwise.errors import CheckpointError, InputError, StoreError
from shardwise.weights.checkpoint import manifest
from shardwise.weights.checkpoint.places import Place, Url

PARTIAL = ".partial"

log = logging.getLogger(__name__)


class DiskCommit:
    """Rank 0's part in a save to a folder. The ranks write into `aside`, which is on the same file system."""

    def __init__(self, folder: Path) -> None:
        """Removes what a killed save has left."""
        if folder.exists() and (not folder.is_dir() or manifest.is_foreign(folder)):
            raise InputError(f"{folder} exists and is not a checkpoint")
        beside = folder.with_name(f".{folder.name}{PARTIAL}")
        self._folder, self.aside = folder, folder / PARTIAL if folder.exists() else beside
        for leftover in (beside, self.aside):
            shutil.rmtree(leftover, ignore_errors=True)
        self.aside.mkdir(parents=True)

    def finish(self, content: manifest.Manifest) -> None:
        try:
            _commit(self.aside, self._folder, content)
        except OSError as error:
            raise CheckpointError(f"cannot write {error.filename or self._folder}: {error.strerror}") from None

    def close(self) -> None:
        shutil.rmtree(self.aside, ignore_errors=True)  # after a full disk, this gives the space back


class StoreCommit:
    """Rank 0's part in a save to a URL. The ranks write their files in place, under names that are new.

    The manifest is replaced only if it is still the one that this save began with. So of two saves that overlap
    only one commits, and that one may delete every other data file that it saw before it did.
    """

    def __init__(self, folder: Url) -> None:
        self._folder, self._store, self._manifest = folder, folder.store, (folder / manifest.NAME).key
        self.aside = folder  # no other place is needed
        self._began_with = self._store.revision(self._manifest)
        if folder.is_file() or (self._began_with is not None and manifest.is_foreign(folder)):
            raise InputError(f"{folder} exists and is not a checkpoint")

    def finish(self, content: manifest.Manifest) -> None:
        present = {file.key for file in self._folder.glob(manifest.DATA_FILES)}
        ours = {(self._folder / record.name).key for record in content.files}
        if not (ours <= present and self._store.swap(self._manifest, manifest.encode(content), self._began_with)):
            self._store.delete(sorted(ours & present))
            raise CheckpointError(f"another program has written to {self._folder} during this save, which is given up")
        self._store.make_durable(self._manifest)
        try:
            self._store.delete(sorted(present - ours))
        except StoreError as error:
            log.warning("%s is saved, but the files of an earlier save remain: %s", self._folder, error)

    def close(self) -> None:
        """After a failure the files stay until the next save: the store may be down, or may have the manifest."""


def begin(folder: Place) -> DiskCommit | StoreCommit:
    return StoreCommit(folder) if isinstance(folder, Url) else DiskCommit(folder)


def _commit(aside: Path, folder: Path, content: manifest.Manifest) -> None:
    """Every rank's file must be on the disk already."""
    manifest.write(aside / manifest.NAME, content)
    if aside.parent != folder:
        publish_folder(aside, folder)
        return
    # Data files have new names at each save, so the old checkpoint is whole until its manifest is replaced.
    names = {record.name for record in content.files}
    for name in names:
        (aside / name).rename(folder / name)
    sync(folder)
    (aside / manifest.NAME).replace(folder / manifest.NAME)
    sync(folder)
    aside.rmdir()
    for path in folder.glob(manifest.DATA_FILES):
        if path.name not in names:
            path.unlink()


def publish_folder(aside: Path, folder: Path) -> None:
    sync(aside)
    aside.rename(folder)
    sync(folder.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
