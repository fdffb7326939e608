# ruff: noqa: PTH110, PTH111, PTH112  (pathlib raises on an unknown user or an overlong name)

import argparse
import json
import os
from pathlib import Path
from typing import Any

from shardwise.config import parsing
from shardwise.config.sources import split_key
from shardwise.errors import InputError, refuse_url
from shardwise.journal import notices
from shardwise.run import api

# What these name is not read, and may have gone. Each stands also for the keys that begin with it.
_ONLY_FOR_TRAINING = (
    "data.train",
    "run.trackers",
    "trainer.offload.dir",
    "algorithm.advantage",
    "algorithm.loss",
    "critic.",
    "teacher.",
    "trainer.backend",
    "trainer.pp",
)


def add_to(commands: Any) -> None:
    summary = "sample and score data.val, with a model, a run or a checkpoint"
    parser = commands.add_parser(
        "eval",
        help=summary,
        description=f"{summary}, and print the figures as one JSON object",
        usage="shardwise eval [CONFIG.yaml | RUN | CHECKPOINT] [key=value ...] [--samples FILE]",
    )
    parser.add_argument("settings", nargs="*", help="as for `shardwise train`; a run gives its own config")
    parser.add_argument("--samples", metavar="FILE", help="write every sample here, as a run does in samples/")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    with api.as_our_errors("shardwise eval"):
        values, trained = _read(options.settings)
    run_values(values, trained, options.samples)


def run_values(values: dict[str, Any], trained: Path | None, samples_file: str | None = None) -> None:
    """Evaluate a config's model, or else the run or checkpoint `trained`, and print the figures."""
    with api.as_our_errors("shardwise eval"):
        config = parsing.build(_for_validation(values), needs_data=False)
        if config.run.dry:
            raise InputError("run.dry is for `shardwise train`; eval always loads the model")
        samples = _samples_file(samples_file, _validation_files(values)) if samples_file else None

        from shardwise.journal.folder import encode_line, naming_failures
        from shardwise.run.evaluation import evaluate
        from shardwise.run.figures import records

        result = evaluate(config, trained)
        notices.result(json.dumps(result.line))
        if samples:
            with naming_failures("write", samples), samples.open("wb") as file:
                file.writelines(map(encode_line, records(result.groups)))


def _read(arguments: list[str]) -> tuple[dict[str, Any], Path | None]:
    """The config's values; and, if they are a run's own, that run or checkpoint."""
    from shardwise.journal.checkpoints import CHECKPOINTS
    from shardwise.journal.folder import CONFIG, ORIGIN

    if not arguments:
        raise InputError("name a run, a config, or model.path and data.val")
    first, trained = os.path.expanduser(arguments[0]), None
    if os.path.isdir(first):
        folder, overrides = Path(first).resolve(), arguments[1:]
        run_folder = folder.parent.parent if folder.parent.name == CHECKPOINTS else folder
        if (run_folder / ORIGIN).exists():
            trained = None if "model.path" in parsing.read_arguments(overrides) else folder
            arguments = [str(run_folder / CONFIG), *overrides, f"run.dir={run_folder}"]
        else:
            arguments = [f"model.path={folder}", *overrides]
    elif "=" not in first and not os.path.exists(first):
        raise InputError(f"there is no config or run folder {first}; for a model or a URL, write model.path={first}")
    values = parsing.read_arguments(arguments)
    if not _validation_files(values):
        raise InputError("data.val must be set: it is what `shardwise eval` samples")
    return values, trained


def _validation_files(values: dict[str, Any]) -> list[str]:
    return [file for name, files in values.items() if split_key(name)[1] == "data.val" for file in files]


def _for_validation(values: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that only training reads, and without the sources that have nothing to validate."""
    kept = {}
    for name, value in values.items():
        source, key = split_key(name)
        if not key.startswith(_ONLY_FOR_TRAINING) and (not source or values.get(f"{source}.data.val")):
            kept[name] = value
    return kept


def _samples_file(given: str, data_files: list[str]) -> Path:
    """Refuse now what could not be written once the samples are there."""
    refuse_url(given, "--samples")
    path = Path(os.path.expanduser(given))
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"--samples: cannot write a file at {path}")
    if path.resolve() in {Path(each).resolve() for each in data_files}:
        raise InputError(f"--samples: {path} is data.val itself")
    return path
