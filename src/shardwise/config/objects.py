"""Functions, classes and rows that are passed from Python. A config holds a `<name>` in the place of each."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from shardwise.base import plugins
from shardwise.config.sources import SOURCES, split_key
from shardwise.errors import InputError


class _Argument(NamedTuple):
    """One of `shardwise.train`."""

    key: str  # of the config, whose place it takes
    fits: Callable[[Any], bool]
    takes: str
    otherwise: str  # what only the config can name


def _are_rewards(value: object) -> bool:
    """A list may mix functions with the texts that name rewards in a config."""
    if isinstance(value, list | tuple):
        return len(value) > 0 and all(callable(each) or isinstance(each, str) for each in value)
    return callable(value)


def _are_tools(value: object) -> bool:
    return callable(value) or (isinstance(value, list | tuple) and all(map(callable, value)))


_ROWS = "a datasets.Dataset (one split) or a list of mappings"
_ARGUMENTS = {
    "data": _Argument("data.train", plugins.are_rows, _ROWS, "a file"),
    "val": _Argument("data.val", plugins.are_rows, _ROWS, "a file"),
    "reward": _Argument("reward", _are_rewards, "a function, or a list of rewards", "one built-in reward"),
    "loss": _Argument("algorithm.loss", callable, "a function", "a built-in loss"),
    "tools": _Argument("agent.tools", _are_tools, "functions", "a file.py:function"),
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
            if not argument.fits(value):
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
        source, own_key = split_key(key)
        name = _NAME_OF_KEY.get(own_key)
        if name is None:
            return self.with_names(value, f"{key}.") if isinstance(value, Mapping) and _is_section(key) else value
        if isinstance(value, list | tuple) and (name == "tools" or (name == "reward" and _has_text(value))):
            return [self._keep(each, plugins.name_of(each)) if callable(each) else each for each in value]
        if not _ARGUMENTS[name].fits(value):
            return value
        if name in ("data", "val"):
            label = f"{source} {name}".removeprefix(f"{SOURCES}.") if source else name
            return [self._keep(value, label)]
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


def _has_text(values: Iterable[object]) -> bool:
    return any(isinstance(each, str) for each in values)


def _is_section(key: str) -> bool:
    """Whether objects may lie under it."""
    _, within = split_key(f"{key}.")
    return key == SOURCES or any(each.startswith(within) for each in _NAME_OF_KEY)
