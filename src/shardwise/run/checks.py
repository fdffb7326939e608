"""Paths in a config, and the faults that no single value shows. All of it runs before any heavy import."""

import logging
import os
import re
import shutil
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from shardwise.errors import InputError
from shardwise.rewards.builtin import BUILT_IN
from shardwise.run.config import Config

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

log = logging.getLogger(__name__)


def resolve_paths(values: dict[str, Any], beside: Path) -> dict[str, Any]:
    """Make paths absolute. An input is looked for beside the config file first, then in the working folder."""

    def found(text: str) -> str:
        path = Path(os.path.expanduser(text))  # noqa: PTH111 (the method raises on an unknown user)
        return next((str(each.absolute()) for each in (beside / path, path) if os.path.exists(each)), text)  # noqa: PTH110

    resolved = dict(values)
    for name, value in values.items():
        if value is None:
            continue
        if name in ("model.path", "data.train", "data.val") or (
            name == "data.template" and value not in ("model", "raw")
        ):
            resolved[name] = found(value)
        elif name == "generator.python":
            resolved[name] = shutil.which(found(value)) or value
        elif name == "reward" and ":" in value:
            file, _, function = value.rpartition(":")
            resolved[name] = f"{found(file)}:{function}"
        elif name in ("run.dir", "trainer.offload.dir"):
            resolved[name] = str(Path(os.path.expanduser(value)).absolute())  # noqa: PTH111
    return resolved


def check(config: Config) -> None:
    files = {"data.train": config.data.train, "data.val": config.data.val, "generator.python": config.generator.python}
    if config.data.template not in ("model", "raw"):
        files["data.template"] = config.data.template
    if ":" in config.reward:
        files["reward"] = config.reward.rpartition(":")[0]
    elif config.reward not in BUILT_IN:
        nearest = get_close_matches(config.reward, BUILT_IN, 1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"the built-in ones are {', '.join(BUILT_IN)}"
        raise InputError(f"reward: {config.reward!r} is neither built in nor of the form file.py:function; {hint}")
    for key, file in files.items():
        if file and not os.path.isfile(file):  # noqa: PTH113 (the method raises on an overlong name)
            raise InputError(f"{key}: there is no file {file}")
    if not os.path.isdir(config.model.path) and not _HUB_NAME.fullmatch(config.model.path):  # noqa: PTH112
        raise InputError(f"model.path: there is no folder {config.model.path}")
    if config.trainer.offload.dir and not Path(config.trainer.offload.dir).is_dir():
        raise InputError(f"trainer.offload.dir: there is no folder {config.trainer.offload.dir}")
    if config.algorithm.mini_batches > config.rollout.prompts:
        raise InputError("algorithm.mini_batches cannot be more than rollout.prompts: a group is never divided")
    if config.val.every and not config.data.val:
        raise InputError("val.every is set, but data.val is not")
    if config.sync.mode == "direct" and config.trainer.offload.params != "none":
        raise InputError("sync.mode=direct moves host weights into shared memory, undoing trainer.offload.params")
    if config.rollout.n == 1:
        log.warning("with rollout.n=1 every advantage is 0, so rewards cannot teach the model anything")
