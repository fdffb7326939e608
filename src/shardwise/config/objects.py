"""Functions and classes that are passed from Python. A config holds a `<name>` in the place of each."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from shardwise.base import plugins
from shardwise.errors import InputError

_KINDS = {
    "reward": (plugins.are_functions, "a function", "a built-in reward"),
    "agent.tools": (plugins.are_functions, "functions", "a file.py:function"),
    "agent.environment": (plugins.are_factories, "a class", "a file.py:Class"),
    "agent.rollout": (callable, "a function", "a file.py:function"),
}


class PassedObjects:
    """Keeps objects in `plugins.passed_from_python` until it is closed."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def names_for(self, key: str, value: Any) -> str | list[str]:
        """The config's value for an argument of `train`."""
        if key == "agent.tools" and isinstance(value, list | tuple):
            return [name for tool in value for name in self.names_for(key, tool)]
        fits, takes, otherwise = _KINDS[key]
        if not fits(value):
            argument = key.removeprefix("agent.")
            raise InputError(f"{argument}= takes {takes}, not {value!r:.80}; {otherwise} is named in the config")
        return [self._keep(value)] if key == "agent.tools" else self._keep(value)

    def with_names(self, config: Mapping[str, Any], section: str = "") -> dict[str, Any]:
        """A mapping, nested or dotted, with names in place of its objects."""
        return {name: self._named(f"{section}{name}", value) for name, value in config.items()}

    def close(self) -> None:
        while self._names:
            del plugins.passed_from_python[self._names.pop()]

    def _named(self, key: str, value: Any) -> Any:
        if key == "agent" and isinstance(value, Mapping):
            return self.with_names(value, "agent.")
        if key == "agent.tools" and isinstance(value, list | tuple):
            return [self._named(key, tool) for tool in value]
        return self._keep(value) if key in _KINDS and _KINDS[key][0](value) else value

    def _keep(self, value: Any) -> str:
        """The name is the same in every start, unless a run that is still open has it for another object."""
        parts = value if isinstance(value, list | tuple) else [value]
        stem = re.sub("[:\0]", "_", "+".join(map(plugins.name_of, parts)))
        names = itertools.chain([f"<{stem}>"], (f"<{stem} {number}>" for number in itertools.count(2)))
        name = next(each for each in names if each not in plugins.passed_from_python)
        plugins.passed_from_python[name] = value
        self._names.append(name)
        return name
