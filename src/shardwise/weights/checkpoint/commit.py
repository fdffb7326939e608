"""Make a written checkpoint visible in one step, so that a crash leaves the old one or the new."""

import os
import shutil
from pathlib import Path

from shardwise.errors import InputError
from shardwise.weights.checkpoint import manifest

PARTIAL = ".partial"


def make_aside(folder: Path) -> Path:
    """An empty folder to write in, on the same file system. What a killed save left there is removed."""
    if folder.exists() and (not folder.is_dir() or manifest.is_foreign(folder)):
        raise InputError(f"{folder} exists and is not a checkpoint")
    beside = folder.with_name(f".{folder.name}{PARTIAL}")
    aside = folder / PARTIAL if folder.exists() else beside
    for leftover in (beside, aside):
        shutil.rmtree(leftover, ignore_errors=True)
    aside.mkdir(parents=True)
    return aside


def commit(aside: Path, folder: Path, content: manifest.Manifest) -> None:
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
