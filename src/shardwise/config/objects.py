"""Functions, classes and rows that are passed from Python. A config holds a `<name>` in the place of each."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shardwise.base import plugins
from shardwise.errors import InputError
from shardwise.rl.data import passed


class _Argument(NamedTuple):
    """One of `shardwise.train`."""

    key: str  # of the config, whose place it takes
    fits: Callable[[Any], bool]
    takes: str
    otherwise: str  # what only the config can name


_ROWS = "a datasets.Dataset (one split) or a list of mappings"
_ARGUMENTS = {
    "data": _Argument("data.train", passed.are_rows, _ROWS, "a file"),
    "val": _Argument("data.val", passed.are_rows, _ROWS, "a file"),
    "reward": _Argument("reward", plugins.are_functions, "a function", "a built-in reward"),
    "loss": _Argument("algorithm.loss", callable, "a function", "a built-in loss"),
    "tools": _Argument("agent.tools", plugins.are_functions, "functions", "a file.py:function"),
    "environment": _Argument("agent.environment", plugins.are_factories, "a class", "a file.py:Class"),
    "rollout": _Argument("agent.rollout", callable, "a function", "a file.py:function"),
}
_NAME_OF_KEY = {argument.key: name for name, argument in _ARGUMENTS.items()}


class PassedObjects:
    """Keeps objects in `plugins.passed_from_python` until it is closed."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def values_for(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """By config key, the names for those of `train`'s arguments that were given."""
        values = {}
        for name, value in arguments.items():
            if value is None:
                continue
            argument = _ARGUMENTS[name]
            if not (argument.fits(value) or (name == "tools" and value in ([], ()))):
                raise InputError(
                    f"{name}= takes {argument.takes}, not {value!r:.80}; {argument.otherwise} is named in the config"
                )
            values[argument.key] = self._named(argument.key, [value] if name == "tools" and callable(value) else value)
        return values

    def with_names(self, config: Mapping[str, Any], section: str = "") -> dict[str, Any]:
        """A mapping, nested or dotted, with names in place of its objects."""
        return {name: self._named(f"{section}{name}", value) for name, value in config.items()}

    def close(self) -> None:
        while self._names:
            del plugins.passed_from_python[self._names.pop()]

    def _named(self, key: str, value: Any) -> Any:
        if isinstance(value, Mapping) and any(each.startswith(f"{key}.") for each in _NAME_OF_KEY):
            return self.with_names(value, f"{key}.")
        if key == "agent.tools" and isinstance(value, list | tuple):
            return [self._named(key, tool) for tool in value]
        if key not in _NAME_OF_KEY or not _ARGUMENTS[_NAME_OF_KEY[key]].fits(value):
            return value
        if key.startswith("data."):
            return [self._keep(value, _NAME_OF_KEY[key])]
        parts = value if isinstance(value, list | tuple) else [value]
        return self._keep(value, "+".join(map(plugins.name_of, parts)))

    def _keep(self, value: Any, label: str) -> str:
        """The name is the same in every start, unless a run that is still open has it for another object."""
        stem = re.sub("[:\0]", "_", label)
        names = itertools.chain([f"<{stem}>"], (f"<{stem} {number}>" for number in itertools.count(2)))
        name = next(each for each in names if each not in plugins.passed_from_python)
        plugins.passed_from_python[name] = value
        self._names.append(name)
        return name
