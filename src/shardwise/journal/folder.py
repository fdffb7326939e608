"""The run folder: what produced the run, and what it has done."""

import contextlib
import json
import logging
import math
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from shardwise.errors import InputError, RunError, listed
from shardwise.journal.lock import FolderLock

METRICS, VALIDATION, MODEL = "metrics.jsonl", "validation.jsonl", "model"
HIGHLIGHTS = "samples/highlights.jsonl"
KEPT_ORIGINAL = f"{MODEL}/.weights"
CONFIG, ORIGIN = "config.yaml", "origin.json"

_ENCODING = (
    orjson.OPT_APPEND_NEWLINE
    | orjson.OPT_NON_STR_KEYS
    | orjson.OPT_PASSTHROUGH_DATACLASS
    | orjson.OPT_PASSTHROUGH_DATETIME
    | orjson.OPT_SERIALIZE_NUMPY
)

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


class FolderReader:
    """Reads a run folder, also while its run goes on."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def lines(self, name: str, most: int | None = None) -> list[Line]:
        """The lines of a JSON Lines file, or the first `most`. A last one that a kill cut short is left out."""
        path, lines = self.path / name, []
        with naming_failures("read", path), contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            for number, line in enumerate(islice(file, most), 1):
                try:
                    if line.endswith(b"\n") and line.strip():
                        lines.append(json.loads(line))
                except ValueError:
                    raise InputError(f"{path}, line {number}: not valid JSON; mend or remove it") from None
        return lines

    def settings(self) -> dict[str, Any]:
        """The config of the run's latest start, by dotted key."""
        path = self.path / ORIGIN
        with naming_failures("read", path), contextlib.suppress(FileNotFoundError):
            try:
                return dict(json.loads(path.read_bytes())["config"])
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(f"{path} is damaged: {error}") from None
        return {}


class RunFolder(FolderReader):
    """The folder of the run that holds its lock."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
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

    def append(self, name: str, line: Line) -> None:
        self.lock.check()
        with naming_failures("write", self.path / name), (self.path / name).open("ab") as file:
            file.write(encode_line(line))
            file.flush()
            os.fsync(file.fileno())  # a checkpoint must never be ahead of the metrics

    def write_lines(self, name: str, lines: Iterable[Line]) -> None:
        """Replace a JSON Lines file, holding one line in memory at a time."""
        self.write_parts(name, map(encode_line, lines))

    def write(self, name: str, text: str) -> None:
        self.write_parts(name, [text.encode(errors="backslashreplace")])

    def write_parts(self, name: str, parts: Iterable[bytes]) -> None:
        """Replace a file with all of these bytes, or leave it as it was."""
        self.lock.check()
        path = self.path / name
        partial = path.with_name(f".{path.name}.partial")
        with naming_failures("write", path):
            path.parent.mkdir(exist_ok=True)
            try:
                with partial.open("wb") as file:
                    file.writelines(parts)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)


def encode_line(line: Line) -> bytes:
    """One line of JSON, in UTF-8. Arrays become lists, numbers that are not finite null, and unknown types text."""
    try:
        return orjson.dumps(line, default=_plain, option=_ENCODING)
    except orjson.JSONEncodeError:  # it refuses lone surrogates, and integers of more than 64 bits
        return json.dumps(_plain(line)).encode() + b"\n"


def _plain(value: Any) -> Any:
    """The value in JSON's own types."""
    match value:
        case np.ndarray() | np.generic():
            return _plain(value.tolist())
        case dict():
            return {key: _plain(each) for key, each in value.items()}
        case list() | tuple():
            return [_plain(each) for each in value]
        case float():
            return float(value) if math.isfinite(value) else None
        case str() | int() | None:
            return value
        case _:
            return str(value)
