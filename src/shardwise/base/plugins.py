"""Functions of the user's own, named as `file.py:function`."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from shardwise.errors import InputError

Function = Callable[..., Any]

passed_from_python: dict[str, Any] = {}
"""Objects by the `<name>` that a config has for them. A worker forked from the driver finds them here, unpickled."""


def load(key: str, reference: str) -> Function:
    """A function of two arguments, as an advantage and a loss are. `key` is the config key that named it."""
    found = load_several(key, reference)
    if not callable(found):
        raise InputError(f"{key}: {reference} is a list, and not one function")
    check_call(found, f"{key}: {reference}", "two arguments", None, None)
    return found


def check_call(function: Function, name: str, given: str, /, *arguments: object, **keywords: object) -> None:
    """That it takes such arguments. `name` and `given` say, for the message, which function and which arguments."""
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        raise InputError(f"{name} cannot be called with {given}: {error}") from None
    except ValueError:  # compiled code may not tell its parameters
        pass


def load_several(key: str, reference: str) -> Function | Sequence[Function]:
    """A function, or a list of them."""
    found: Function | Sequence[Function] = load_each(key, [reference], "function", are_functions)[0]
    return found


def load_each(key: str, references: Sequence[str], noun: str, fits: Callable[[object], bool]) -> list[Any]:
    """What each reference names, which must be a `noun` that `fits`. A file is run once, so they share its state."""
    modules: dict[str, ModuleType] = {}
    found = []
    for reference in references:
        if reference in passed_from_python:
            found.append(passed_from_python[reference])
            continue
        file, _, name = reference.rpartition(":")
        if file not in modules:
            modules[file] = _import(key, file)
        value = getattr(modules[file], name, None)
        if not fits(value):
            nearest = get_close_matches(name, [each for each, other in vars(modules[file]).items() if fits(other)], n=1)
            hint = f"; did you mean {nearest[0]}?" if nearest else ""
            raise InputError(f"{key}: {file} has no {noun} {name}{hint}")
        found.append(value)
    return found


def name_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def is_async(function: object) -> bool:
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def are_functions(value: object) -> bool:
    """Whether it is one, or a list of them."""
    return callable(value) or (isinstance(value, list | tuple) and len(value) > 0 and all(map(callable, value)))


def are_factories(value: object) -> bool:
    """Whether it is a class or a function, or a mapping of names to them."""
    return callable(value) or (isinstance(value, dict) and are_functions(list(value.values())))


def are_rows(value: object) -> bool:
    """Whether it is a dataset, or a list with a mapping in it. A list of texts names files."""
    return is_dataset(value) or (isinstance(value, list | tuple) and any(isinstance(row, Mapping) for row in value))


def is_dataset(value: object) -> bool:
    """Whether it is a `datasets.Dataset`. It is told without importing that extra."""
    return any(kind.__module__ == "datasets.arrow_dataset" for kind in type(value).__mro__)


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
