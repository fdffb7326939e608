"""Make a config's paths absolute. An input is looked for beside the config file first, then in the working folder."""

import glob
import os
import shutil
from pathlib import Path
from typing import Any

from shardwise.config.sources import split_key
from shardwise.errors import InputError, refuse_url
from shardwise.rl.rewards.settings import MODEL_PREFIX
from shardwise.weights.store import check_url, is_url

FUNCTION_KEYS = ("reward", "algorithm.advantage", "algorithm.loss", "agent.tools", "agent.environment", "agent.rollout")
BASE_MODEL = "base-model"  # in the run folder: what was made of a `model.path` that is a run or a checkpoint
_MODEL_KEYS = ("model.path", "teacher.path", "critic.path")
_INPUT_KEYS = (
    *_MODEL_KEYS,
    "data.train",
    "data.val",
    "data.template",
    "judge.prompt",
    "generator.python",
    *FUNCTION_KEYS,
)
_OUTPUT_KEYS = ("run.dir", "trainer.offload.dir")


def resolve(values: dict[str, Any], beside: Path) -> dict[str, Any]:
    """Here and in the checks `os.path` is used, as `Path` raises on an unknown user or an overlong name."""

    def found(text: str) -> str:
        path = Path(os.path.expanduser(text))
        return next((str(each.absolute()) for each in (beside / path, path) if os.path.exists(each)), text)

    def located(reference: str) -> str:
        if reference.startswith(MODEL_PREFIX) and reference != MODEL_PREFIX:
            return MODEL_PREFIX + found(reference.removeprefix(MODEL_PREFIX))
        file, colon, function = reference.rpartition(":")
        return f"{found(file)}:{function}" if colon else reference

    def matching(text: str) -> list[str]:
        if not os.path.exists(found(text)):
            for root in (beside.absolute(), Path.cwd()):
                if matches := glob.glob(os.path.expanduser(text), root_dir=root, recursive=True):
                    return sorted(str(root / match) for match in matches if (root / match).is_file()) or [text]
        return [found(text)]

    def absolute(name: str, value: Any) -> Any:
        if name in ("checkpoint.url", "sync.url") or (name == "model.path" and is_url(value)):
            check_url(value, name)
            return value
        if name in (*_INPUT_KEYS, *_OUTPUT_KEYS):
            for text in value if isinstance(value, list) else [value]:
                refuse_url(text.removeprefix(MODEL_PREFIX), name)
                if "\0" in text:
                    raise InputError(f"{name}: a path cannot have a null character")
        if name in (*_MODEL_KEYS, "judge.prompt") or (name == "data.template" and value not in ("model", "raw")):
            return found(value)
        if name in ("data.train", "data.val"):
            return [path for each in value for path in matching(each)]
        if name == "generator.python":
            return shutil.which(found(value)) or value
        if name in FUNCTION_KEYS:
            return list(map(located, value)) if isinstance(value, list) else located(value)
        if name in _OUTPUT_KEYS:
            return str(Path(os.path.expanduser(value)).absolute())
        return value

    return {name: None if value is None else absolute(split_key(name)[1], value) for name, value in values.items()}
