"""Functions of the user's own, named as `file.py:function`."""

import importlib.util
import sys
import traceback
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from shardwise.errors import InputError


def load(key: str, reference: str) -> Callable[..., Any]:
    """`key` is the config key that named it."""
    file, _, name = reference.rpartition(":")
    spec = importlib.util.spec_from_file_location(f"_shardwise_{key.replace('.', '_')}", file)
    if spec is None or spec.loader is None:
        raise InputError(f"{key}: {file} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(Path(file).parent))  # for the modules beside it
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: cannot import {file}: {describe_failure(error)}") from None
    function = getattr(module, name, None)
    if not callable(function):
        nearest = get_close_matches(name, [each for each, value in vars(module).items() if callable(value)], n=1)
        raise InputError(f"{key}: {file} has no function {name}" + (f"; did you mean {nearest[0]}?" if nearest else ""))
    return function  # type: ignore[no-any-return]


def describe_failure(error: BaseException) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__)[1:] if not f.filename.startswith("<frozen")]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
