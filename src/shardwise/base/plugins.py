"""Functions of the user's own, named as `file.py:function`."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import Any

from shardwise.errors import InputError

Function = Callable[..., Any]


def load(key: str, reference: str) -> Function:
    """A function of two arguments, as an advantage and a loss are. `key` is the config key that named it."""
    found = load_several(key, reference)
    if not callable(found):
        raise InputError(f"{key}: {reference} is a list, and not one function")
    try:
        inspect.signature(found).bind(None, None)
    except TypeError as error:
        raise InputError(f"{key}: {reference} cannot be called with two arguments: {error}") from None
    except ValueError:  # compiled code may not tell its parameters
        pass
    return found


def load_several(key: str, reference: str) -> Function | Sequence[Function]:
    """A function, or a list of them."""
    file, _, name = reference.rpartition(":")
    module = _import(key, file)
    found: Function | Sequence[Function] = getattr(module, name, ())
    if not are_functions(found):
        nearest = get_close_matches(name, [each for each, value in vars(module).items() if callable(value)], n=1)
        raise InputError(f"{key}: {file} has no function {name}" + (f"; did you mean {nearest[0]}?" if nearest else ""))
    return found


def are_functions(value: object) -> bool:
    """Whether it is one, or a list of them."""
    return callable(value) or (isinstance(value, list | tuple) and len(value) > 0 and all(map(callable, value)))


def describe_failure(error: BaseException) -> str:
    """The error, and the line that raised it."""
    frames = [f for f in traceback.extract_tb(error.__traceback__)[1:] if not f.filename.startswith("<frozen")]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def _import(key: str, file: str) -> ModuleType:
    sys.path.append(str(Path(file).parent))  # for the modules beside it
    spec = importlib.util.spec_from_file_location(_module_name(key, Path(file)), file)
    if spec is None or spec.loader is None:
        raise InputError(f"{key}: {file} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: cannot import {file}: {describe_failure(error)}") from None
    return module


def _module_name(key: str, file: Path) -> str:
    """The file's own, unless that is another module's. A process that the function spawns imports it by this name."""
    if file.stem.isidentifier() and file.stem not in sys.modules:
        spec = importlib.util.find_spec(file.stem)
        if spec and spec.origin and Path(spec.origin).resolve() == file.resolve():
            return file.stem
    return f"_shardwise_{key.replace('.', '_')}"
