"""The run folder: what produced the run, and what it has done."""

import contextlib
import json
import logging
import math
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from shardwise.errors import InputError, listed
from shardwise.run import schema
from shardwise.run.config import Config
from shardwise.run.fingerprints import differences
from shardwise.run.lock import FolderLock

FORMAT_VERSION = 1
METRICS, VALIDATION, MODEL, CHECKPOINTS = "metrics.jsonl", "validation.jsonl", "model", "checkpoints"
HIGHLIGHTS = "samples/highlights.jsonl"
_ORIGIN, _CONFIG = "origin.json", "config.yaml"

Line = dict[str, Any]

log = logging.getLogger(__name__)


class Origin(msgspec.Struct):
    format_version: int
    fingerprints: dict[str, str]
    config: dict[str, Any]
    packages: dict[str, str]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        ours = (_CONFIG, METRICS, VALIDATION, MODEL, "samples", "report.html")
        if not (path / _ORIGIN).exists() and (taken := [name for name in ours if (path / name).exists()]):
            raise InputError(f"run.dir: {path} is not a run folder, and a run would overwrite its {listed(taken)}")
        try:
            path.mkdir(parents=True, exist_ok=True)
            self.lock = FolderLock(path)
        except OSError as error:
            raise InputError(f"run.dir: cannot write to {path}: {error.strerror}") from None

    def record_origin(self, config: Config, fingerprints: dict[str, str], *, resuming: bool) -> None:
        """A resume may change the settings, and is told which it did; it may not change the model or the data."""
        settings = json.loads(json.dumps(schema.flatten(config)))
        if resuming and (self.path / _ORIGIN).exists():
            before = self._read_origin()
            if changed := differences(before.fingerprints, fingerprints):
                raise InputError(
                    f"{self.path} cannot be resumed, because these have changed since it began: {listed(changed)}. "
                    "Put them back, or choose another run.dir"
                )
            if changes := [
                f"{k} from {old!r} to {settings.get(k)!r}" for k, old in before.config.items() if old != settings.get(k)
            ]:
                log.info("this resume changes %s", listed(changes, 20))
            fingerprints = before.fingerprints | fingerprints
        packages = {name: version(name) for name in ("shardwise", "torch", "transformers")}
        self.write(
            _ORIGIN, json.dumps(msgspec.to_builtins(Origin(FORMAT_VERSION, fingerprints, settings, packages)), indent=1)
        )
        self.write(_CONFIG, schema.as_yaml(settings))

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
        text = (self.path / name).read_text() if (self.path / name).exists() else ""
        lines = []
        for number, line in enumerate(text.split("\n")[:-1], 1):
            try:
                lines += [json.loads(line)] if line.strip() else []
            except ValueError:
                raise InputError(f"{self.path / name}, line {number}: not valid JSON; mend or remove it") from None
        return lines

    def append(self, name: str, line: Line) -> None:
        self.lock.check()
        with (self.path / name).open("a") as file:
            file.write(_encode(line))
            file.flush()
            os.fsync(file.fileno())  # a checkpoint must never be ahead of the metrics

    def write_lines(self, name: str, lines: list[Line]) -> None:
        self.write(name, "".join(map(_encode, lines)))

    def write(self, name: str, text: str) -> None:
        """All or nothing."""
        self.lock.check()
        path = self.path / name
        path.parent.mkdir(exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        try:
            with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                partial.unlink()

    def _read_origin(self) -> Origin:
        try:
            origin = msgspec.json.decode((self.path / _ORIGIN).read_bytes(), type=Origin)
        except msgspec.DecodeError as error:
            raise InputError(f"{self.path / _ORIGIN} is damaged: {error}") from None
        if origin.format_version > FORMAT_VERSION:
            raise InputError(f"{self.path} was written by a later shardwise; upgrade to resume it")
        return origin


def _encode(line: Line) -> str:
    """JSON has no NaN."""
    finite = {key: None if isinstance(each, float) and not math.isfinite(each) else each for key, each in line.items()}
    return json.dumps(finite, default=str) + "\n"
