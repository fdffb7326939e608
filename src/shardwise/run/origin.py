"""A run folder's record of what the run was made from, and what a resume may and may not change of that."""

import json
import logging
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from shardwise.base.text import read_text
from shardwise.config import schema, sources
from shardwise.config.paths import BASE_MODEL
from shardwise.config.sections import Config
from shardwise.errors import InputError, RunError, listed
from shardwise.journal.checkpoints import has_checkpoints
from shardwise.journal.folder import CONFIG, ORIGIN, RunFolder
from shardwise.rl.model import files
from shardwise.rl.rewards.settings import MODEL_PREFIX
from shardwise.run import base_model, fingerprints

if TYPE_CHECKING:  # which imports this module
    from shardwise.run.inputs import Inputs

FORMAT_VERSION = 1
_ITS_MODELS = " (models)"  # after a key in `Origin.watched` that may name functions too
_MOST_TEMPLATE_BYTES = 1 << 20
_SEEN_BY_THE_MODEL = ("data.template", "data.template_options", "data.system", "model.context", "model.image_options")

log = logging.getLogger(__name__)


class Provenance(msgspec.Struct, frozen=True):
    """What an export must know of the run. Each checkpoint has it, so that one can be copied out of its folder."""

    model: str  # hub name or folder
    commit: str | None
    fingerprints: dict[str, str]  # of the model's files
    covers_subfolders: bool
    template: str | None
    settings: dict[str, Any]  # those that decide what the model sees
    compute_dtype: str | None = None
    model_is_kept: bool = False  # the run began from another, and `model` is inside its own folder

    def model_for(self, run: Path | None) -> str:
        """`model`, for a checkpoint that now lies in the folder `run`, which may have been moved."""
        return str(run / BASE_MODEL) if run and self.model_is_kept else self.model

    def changes_in(self, folder: Path) -> list[str]:
        """The files by which a model's folder differs from the one that the run began with."""
        now = fingerprints.of_model(folder)
        if self.covers_subfolders:
            now |= fingerprints.of_nested_files(folder)
        return fingerprints.differences(self.fingerprints, now)

    def prompting_unlike(self, config: Config) -> list[str]:
        """The run's settings that shaped its prompts, that its model's files cannot hold, and that `config` lacks."""
        now = schema.flatten(config)
        keys = [key for key in ("data.system", "data.template_options") if self.settings.get(key)]
        if self.settings.get("data.template") == "raw":
            keys.append("data.template")
        return [f"{key}={self.settings[key]!r}" for key in keys if self.settings[key] != now[key]]


class Origin(msgspec.Struct):
    """The fields that have defaults are absent from the folders of the first release."""

    format_version: int
    fingerprints: dict[str, str]
    config: dict[str, Any]
    packages: dict[str, str]
    nested_fingerprints: dict[str, str] | None = None  # of the model's files that lie in subfolders
    watched: dict[str, str] = {}  # by config key, the fingerprints of files that may change with a notice
    commit: str | None = None  # of a model from the hub
    template: str | None = None  # the text of `data.template`, if that is a file
    kept_model: str | None = None  # the folder that was made of `model.path`, if that is a run or a checkpoint

    def write(self, folder: RunFolder) -> None:
        """Keep it in the run folder, with the config as a file that `shardwise train` takes."""
        folder.write(ORIGIN, json.dumps(msgspec.to_builtins(self), indent=1))
        folder.write(CONFIG, schema.as_yaml(self.config))

    def provenance(self) -> Provenance:
        template, template_file = self.template, Path(self.config["data.template"])
        if template is None and template_file.is_absolute() and template_file.is_file():  # the first release kept none
            template = read_text(template_file, _MOST_TEMPLATE_BYTES)
        return Provenance(
            self.kept_model or self.config["model.path"],
            self.commit,
            self.model_fingerprints(),
            self.nested_fingerprints is not None,
            template,
            {key: self.config.get(key) for key in _SEEN_BY_THE_MODEL},
            model_is_kept=self.kept_model is not None,
        )

    def model_fingerprints(self) -> dict[str, str]:
        return fingerprints.only_the_models(self.fingerprints) | (self.nested_fingerprints or {})


def read(run: Path) -> Origin | None:
    path = run / ORIGIN
    try:
        origin = msgspec.json.decode(path.read_bytes(), type=Origin)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise RunError(f"cannot read {path}: {error.strerror}") from None
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if origin.format_version > FORMAT_VERSION:
        raise InputError(f"{run} was written by a later shardwise; upgrade to resume it")
    return origin


def is_resuming(config: Config) -> bool:
    return has_checkpoints(config.checkpoint, Path(config.run.dir))


def locate_model(config: Config, *, weights: bool) -> Path:
    """The model's folder. A resume gets the model that it began with, wherever a branch or a run has gone since.

    A run or a checkpoint is written out into `run.dir`, which takes that folder's lock for a while.
    """
    path, revision = config.model.path, config.model.revision
    before = _resumed(config)
    began_with = before.model_fingerprints() if before else None
    if folder := base_model.locate(config, began_with, weights=weights, scratch=None):
        return folder
    if before and (before.config.get("model.path"), before.config.get("model.revision")) == (path, revision):
        revision = before.commit or revision
    return files.locate(path, revision, weights=weights)


def with_model_in(config: Config, scratch: Path) -> Config:
    """For a command that leaves `run.dir` alone: a `model.path` that is a run becomes a model folder in `scratch`."""
    before = _resumed(config)
    folder = base_model.locate(config, before.model_fingerprints() if before else None, weights=True, scratch=scratch)
    return replace(config, model=replace(config.model, path=str(folder))) if folder else config


def of_start(inputs: "Inputs") -> Origin:
    """The record for this start. A resume is told what it changes, which cannot be the model."""
    config, folder = inputs.config, inputs.model_folder
    own_template = config.data.template not in ("model", "raw")
    kept = base_model.is_kept(config, folder)
    now = Origin(
        FORMAT_VERSION,
        fingerprints.of_inputs(inputs),
        json.loads(json.dumps(schema.flatten(config))),
        {name: _version_of(name) for name in ("shardwise", "torch", "transformers")},
        nested_fingerprints=fingerprints.of_nested_files(folder),
        watched=fingerprints.of_watched_files(config) | _of_other_models(config),
        commit=None if kept or Path(config.model.path).is_dir() else folder.name,
        template=read_text(Path(config.data.template), _MOST_TEMPLATE_BYTES) if own_template else None,
        kept_model=str(folder) if kept else None,
    )
    if before := _resumed(config):
        _compare(before, now, config)
        validated = {name: each for name, each in before.fingerprints.items() if fingerprints.is_of_validation(name)}
        now.fingerprints = validated | now.fingerprints
    return now


def _of_other_models(config: Config) -> dict[str, str]:
    """By config key: the fingerprints of the teacher and the reward models. A dry run may lack their weights."""
    paths = {"teacher.path": [config.teacher.path] if config.teacher.path else []}
    for source in sources.sources_of(config).values():
        if not source.name or "reward" in config.sources[source.name]:
            named = (each for each in source.config.rewards if each.startswith(MODEL_PREFIX))
            paths[source.key("reward") + _ITS_MODELS] = [each.removeprefix(MODEL_PREFIX) for each in named]
    return {
        key: "+".join(sorted(each for path in own for each in fingerprints.of_model(files.locate(path)).values()))
        for key, own in paths.items()
        if own and not config.run.dry
    }


def _version_of(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:  # it runs from a checkout, through PYTHONPATH
        return "not installed"


def _resumed(config: Config) -> Origin | None:
    return read(Path(config.run.dir)) if is_resuming(config) else None


def _compare(before: Origin, now: Origin, config: Config) -> None:
    changed = fingerprints.differences(before.fingerprints, now.fingerprints)
    if before.nested_fingerprints is not None:
        changed += fingerprints.differences(before.nested_fingerprints, now.nested_fingerprints or {})
    data = list(filter(fingerprints.is_of_data, changed))
    if data == changed and config.data.accept_changes:
        _tell_of_new_data(data)
    elif changed:
        places = "run.dir and checkpoint.url" if config.checkpoint.url else "run.dir"
        otherwise = "; or go on with the new data, by data.accept_changes=true" if data == changed else ""
        raise InputError(
            f"{config.run.dir} cannot be resumed, because these have changed since it began: {listed(changed)}. "
            f"Put them back, or choose another {places}{otherwise}"
        )
    old, new = sources.spread(before.config), sources.spread(now.config)
    added = [key for key in new if key not in old and sources.split_key(key)[0]]
    settings = [key for key in (*old, *added) if old.get(key) != new.get(key)]
    if settings:
        changes = [f"{key} from {old.get(key)!r} to {new.get(key)!r}" for key in settings]
        log.info("this resume changes %s", listed(changes, 20))
    for watched, fingerprint in now.watched.items():
        key = watched.removesuffix(_ITS_MODELS)
        if key not in settings and before.watched.get(watched, fingerprint) != fingerprint:
            log.warning("%s: the file of %s has changed since this run last started", key, new[key])


def _tell_of_new_data(changed: list[str]) -> None:
    if validation := list(filter(fingerprints.is_of_validation, changed)):
        log.warning("%s changed; checkpoint.keep_best still compares with the earlier validations", listed(validation))
    if training := [name for name in changed if name not in validation]:
        log.warning("%s changed; the run goes on, and takes new rows from their start", listed(training))
