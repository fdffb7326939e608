"""Runs a reward function on the main thread of its own process, where `signal.alarm` works and a hang can be ended."""

import importlib.util
import json
import math
import sys
import traceback
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from shardwise.errors import InputError, RunError
from shardwise.rewards.builtin import BUILT_IN


class RewardWorker:
    def __init__(self, reward: str) -> None:
        self._name = reward
        self._function = None if reward in BUILT_IN else _import(reward)

    def score(self, completion: str, answer: Any, row: str, where: str) -> float:
        if self._function is None:
            return BUILT_IN[self._name](completion, answer)
        try:
            result = self._function(completion, json.loads(row))
        except (Exception, SystemExit) as error:
            raise RunError(f"the reward {self._name} failed on {where}: {_describe(error)}") from None
        try:
            value = math.nan if isinstance(result, str | bytes) else float(result)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            value = math.nan
        if not math.isfinite(value):
            raise RunError(f"the reward {self._name} gave {result!r:.80} on {where}, and not a finite number")
        return value


def _import(reward: str) -> Callable[[str, dict[str, Any]], Any]:
    file, _, name = reward.rpartition(":")
    spec = importlib.util.spec_from_file_location("_shardwise_reward", file)
    if spec is None or spec.loader is None:
        raise InputError(f"reward: {file} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(Path(file).parent))  # for the modules beside it
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"reward: cannot import {file}: {_describe(error)}") from None
    function = getattr(module, name, None)
    if not callable(function):
        nearest = get_close_matches(name, [key for key, value in vars(module).items() if callable(value)], n=1)
        raise InputError(
            f"reward: {file} has no function {name}" + (f"; did you mean {nearest[0]}?" if nearest else "")
        )
    return function  # type: ignore[no-any-return]


def _describe(error: BaseException) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__)[1:] if not f.filename.startswith("<frozen")]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
