"""Hydra's overrides, with a record of which have been read."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from shardwise.config.parsing import read_arguments, read_yaml
from shardwise.errors import InputError

OURS = "shardwise."


class Arguments:
    def __init__(self, arguments: Sequence[str]) -> None:
        self.values: dict[str, Any] = {}
        self.native: list[str] = []  # for `shardwise train`, as they are
        self.known: set[str] = set()
        for argument in arguments:
            key, separator, text = argument.lstrip("+").partition("=")
            if not separator or not re.fullmatch(r"\w[\w.]*", key):
                raise InputError(f"{argument!r} is not of the form key=value; Hydra's config files are not read")
            if key.startswith(OURS):
                self.native.append(argument.lstrip("+").removeprefix(OURS))
            elif "${" in text:
                raise InputError(f"{key}: Hydra's interpolations are not read; write the value of {text}")
            else:
                self._add(key, _value(key, text))

    def get(self, *keys: str, default: Any = None, kind: type | None = None) -> Any:
        """The value of the first of these names for one setting. A bool, int or float must be like its default."""
        self.known.update(keys)
        key = next((key for key in keys if self.values.get(key) is not None), None)
        if key is None:
            return default
        value, kind = self.values[key], kind or type(default)
        if kind is str and isinstance(value, int | float):
            return str(value)
        fits = {bool: (bool,), int: (int,), float: (int, float), str: (str,)}.get(kind)
        if fits and type(value) not in fits:
            noun = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}[kind]
            raise InputError(f"{key} must be {noun}, not {value!r}")
        return value

    def choice(self, key: str, default: Any, meanings: Mapping[Any, Any], *, function_key: str | None = None) -> Any:
        """What the key's value means. Another is refused, unless our `function_key` is given to stand in for it."""
        if (value := self.get(key, default=default, kind=str)) in meanings:
            return meanings[value]
        if function_key and self.ours(function_key):
            return None
        hint = f". Or write it as a function, and pass {OURS}{function_key}=file.py:function" if function_key else ""
        raise InputError(f"{key}={value} is refused; shardwise has {', '.join(filter(None, meanings))}{hint}")

    def ours(self, key: str) -> Any:
        """The value that one of our own keys is given, or None."""
        return read_arguments(self.native).get(key)

    def under(self, *prefixes: str) -> dict[str, Any]:
        """A free mapping."""
        found: dict[str, Any] = {}
        for key, value in self.values.items():
            if prefix := next((each for each in prefixes if key.startswith(f"{each}.")), None):
                self.known.add(key)
                *path, leaf = key[len(prefix) + 1 :].split(".")
                branch = found
                for part in path:
                    branch = branch.setdefault(part, {})
                branch[leaf] = value
        return found

    def _add(self, key: str, value: Any) -> None:
        if not isinstance(value, dict):
            self.values[key] = value
        for inner, each in value.items() if isinstance(value, dict) else ():
            self._add(f"{key}.{inner}", each)


def _value(key: str, text: str) -> Any:
    if text.lower() in ("yes", "no", "on", "off") or re.fullmatch(r"0[\d_]+|[\d-]+-\d+|[\d:]+:\d+", text):
        return text  # only YAML takes these for something else
    if text[:1] in "[{'\"" or re.fullmatch(r"[\w.+-]+", text):
        with contextlib.suppress(InputError, yaml.YAMLError):  # Hydra has escapes that YAML has not
            return read_yaml(re.sub(r"(?<=\w):(?=\S)", ": ", text) if text.startswith("{") else text, key)
    return text
