"""The parts of a mixture. A source is the run's config with a few keys of its own, and a weight."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from msgspec.structs import replace

from shardwise.config.sections import Config
from shardwise.errors import InputError

SOURCES, WEIGHT = "sources", "weight"
UNNAMED = ""  # the source of the rows that are under none

_KEY = re.compile(rf"({SOURCES}\.[^.]*)(?:\.(.*))?", re.DOTALL)
_OWN_SECTIONS = ("scoring.", "judge.", "agent.")
_OF_ALL_GROUPS = "scoring.drop_rate"
_OWN_KEYS = ("data.train", "data.val", "data.system", "reward", "val.passing")
_AGENTS = ("agent.tools", "agent.environment", "agent.rollout")
OWN_KEYS_IN_WORDS = (
    "weight, data.train, data.val, data.system, data.*_column, reward, val.passing, "
    "and the keys of agent, judge and scoring but drop_rate"
)


class DataSource(NamedTuple):
    name: str
    weight: float
    config: Config  # as it is for this source's rows

    def key(self, name: str) -> str:
        """The full name of one of its keys."""
        return f"{SOURCES}.{self.name}.{name}" if self.name else name

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if not self.name:
                raise
            raise InputError(f"{SOURCES}.{self.name}: {error}") from None


def may_set(key: str) -> bool:
    """Whether a source can have its own value for that key of the config."""
    names_a_column = key.startswith("data.") and key.endswith("_column")
    return key in _OWN_KEYS or names_a_column or (key.startswith(_OWN_SECTIONS) and key != _OF_ALL_GROUPS)


def split_key(name: str) -> tuple[str, str]:
    """`sources.a.data.train` gives `sources.a` and `data.train`. Any other key gives nothing and itself."""
    found = _KEY.fullmatch(name)
    return (found[1], found[2] or "") if found else ("", name)


def gathered(values: dict[str, Any]) -> dict[str, Any]:
    """Values by dotted key, with those of the sources under the one key `sources`, as a `Config` has them."""
    result: dict[str, Any] = {}
    for name, value in values.items():
        prefix, key = split_key(name)
        if prefix:
            result.setdefault(SOURCES, {}).setdefault(prefix.partition(".")[2], {})[key] = value
        else:
            result[name] = value
    return result


def spread(values: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `gathered`."""
    result = {name: value for name, value in values.items() if name != SOURCES}
    for name, own in values.get(SOURCES, {}).items():
        result |= {f"{SOURCES}.{name}.{key}": value for key, value in own.items()}
    return result


def sources_of(config: Config) -> dict[str, DataSource]:
    """By name, after the unnamed one, whose config is the run's own."""
    found = {UNNAMED: DataSource(UNNAMED, 1.0, config)}
    for name, own in config.sources.items():
        found[name] = DataSource(name, own.get(WEIGHT, 1.0), _with_own_keys(config, own))
    return found


def _with_own_keys(config: Config, own: dict[str, Any]) -> Config:
    """What belongs to the run's reward or agent is not handed down to a source that has another."""
    values: dict[str, Any] = {"data.train": [], "data.val": []}
    if "reward" in own:
        values |= {"scoring.weights": [], "scoring.kwargs": {}}
    if own.keys() & _AGENTS:
        values |= {"agent.tools": [], "agent.environment": None, "agent.rollout": None, "agent.kwargs": {}}
    values |= {key: value for key, value in own.items() if key != WEIGHT}
    for key, value in values.items():
        section, _, leaf = key.partition(".")
        config = replace(config, **{section: replace(getattr(config, section), **{leaf: value}) if leaf else value})
    return replace(config, sources={})
