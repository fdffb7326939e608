"""The run folder: what produced the run, and what it has done."""

import contextlib
import json
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwise.errors import InputError, RunError, listed
from shardwise.journal.lock import FolderLock

METRICS, VALIDATION, MODEL = "metrics.jsonl", "validation.jsonl", "model"
HIGHLIGHTS = "samples/highlights.jsonl"
KEPT_ORIGINAL = f"{MODEL}/.weights"
CONFIG, ORIGIN = "config.yaml", "origin.json"

Line = dict[str, Any]

log = logging.getLogger(__name__)


def refuse_foreign(path: Path) -> None:
    """Raise if a run would overwrite files in a folder that is not a run's."""
    ours = (CONFIG, METRICS, VALIDATION, MODEL, "samples", "report.html")
    if not (path / ORIGIN).exists() and (taken := [name for name in ours if (path / name).exists()]):
        raise InputError(f"run.dir: {path} is not a run folder, and a run would overwrite its {listed(taken)}")


@contextlib.contextmanager
def naming_failures(action: str, path: Path) -> Iterator[None]:
    """A full disk shows when a file is flushed or closed, in an error that does not say which file it was."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot {action} {path}: {error.strerror}") from None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        refuse_foreign(path)
        try:
            path.mkdir(parents=True, exist_ok=True)
            self.lock = FolderLock(path)
        except OSError as error:
            raise InputError(f"run.dir: cannot write to {path}: {error.strerror}") from None

    def rewind(self, step: int) -> None:
        """Forget what came after the checkpoint that the run goes on from; with none, everything."""
        for name in (METRICS, VALIDATION, HIGHLIGHTS):
            lines = self.lines(name)
            if name == METRICS and (later := sum(line["step"] > step for line in lines)):
                log.info("%d lines of %s came after step %d, and will be made again", later, name, step)
            self.write_lines(name, [line for line in lines if line["step"] <= step] if step else [])
        for path in (self.path / "samples").glob("*-*.jsonl"):
            if (number := path.stem.rpartition("-")[2]).isdecimal() and int(number) > step:
                path.unlink()

    def lines(self, name: str) -> list[Line]:
        """A last line that a kill cut short is left out."""
        text = ""
        with naming_failures("read", self.path / name), contextlib.suppress(FileNotFoundError):
            text = (self.path / name).read_text()
        lines = []
        for number, line in enumerate(text.split("\n")[:-1], 1):
            try:
                lines += [json.loads(line)] if line.strip() else []
            except ValueError:
                raise InputError(f"{self.path / name}, line {number}: not valid JSON; mend or remove it") from None
        return lines

    def append(self, name: str, line: Line) -> None:
        self.lock.check()
        with naming_failures("write", self.path / name), (self.path / name).open("a") as file:
            file.write(_encode(line))
            file.flush()
            os.fsync(file.fileno())  # a checkpoint must never be ahead of the metrics

    def write_lines(self, name: str, lines: list[Line]) -> None:
        self.write(name, "".join(map(_encode, lines)))

    def write(self, name: str, text: str) -> None:
        """All or nothing."""
        self.lock.check()
        path = self.path / name
        partial = path.with_name(f".{path.name}.partial")
        with naming_failures("write", path):
            path.parent.mkdir(exist_ok=True)
            try:
                with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
                    file.write(text)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)


def _encode(line: Line) -> str:
    """JSON has no NaN."""
    finite = {key: None if isinstance(each, float) and not math.isfinite(each) else each for key, each in line.items()}
    return json.dumps(finite, default=str) + "\n"
