"""Read a YAML file and `key=value` arguments into a `Config`.

The schema, not YAML's guess, decides what a value is: `lr: 1e-6` is a number, and `dir: 007` a name.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml
from msgspec import inspect as types

from shardwise.base.sizes import parse_budget
from shardwise.base.text import read_text, unfenced
from shardwise.config import checks, paths, schema, sources
from shardwise.config.sections import Config
from shardwise.errors import InputError, listed, refuse_url
from shardwise.rl.rewards.settings import MODEL_PREFIX

MAX_CONFIG_BYTES = 1 << 20
_MOST_NODES = 10_000  # with aliases written out
_NULL, _STRING = "tag:yaml.org,2002:null", "tag:yaml.org,2002:str"
_LIST, _MAP = "tag:yaml.org,2002:seq", "tag:yaml.org,2002:map"
_ARGUMENTS, _MAPPING = "the command line", "the config"
_REMOVAL = re.compile(rf"(?:--)?({sources.SOURCES}(?:\.[^.=]+)?)=(?:null)?")
_LISTING_REWARDS = "; their weights go in scoring.weights, and model:PATH has no space"
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class _Loader(yaml.SafeLoader):
    """Also reads `1e-6` as a number where no schema says so, as YAML 1.2 does."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


class _Given(NamedTuple):
    name: str
    node: yaml.Node
    where: str


def parse(arguments: Sequence[str], *, needs_data: bool = True) -> Config:
    """`[CONFIG.yaml] [key=value ...]`; an argument overrides the file."""
    config = build(read_arguments(arguments), needs_data=needs_data)
    checks.check_surroundings(config)
    return config


def parse_given(
    given: Mapping[str, Any] | str | os.PathLike[str], passed: Mapping[str, Any] | None, *, needs_data: bool = True
) -> Config:
    """A mapping or a YAML file. `passed` has, by key, the names of objects from Python, which override it."""
    values = read_mapping(given) if isinstance(given, Mapping) else _read_file(given)
    config = build(paths.resolve(values, Path()) | dict(passed or {}), needs_data=needs_data)
    checks.check_surroundings(config)
    return config


def read_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """Checked values by dotted key, with absolute paths."""
    files = [each for each in arguments if "=" not in each or os.path.isfile(each)]
    if len(files) > 1 or (files and files[0] != arguments[0]):
        raise InputError(
            f"{files[-1]!r} is not of the form key=value, and only the first argument may be a file; "
            "put quotation marks around a glob or a list"
        )
    values = _read_file(files[0]) if files else {}
    overrides: dict[str, Any] = {}
    for argument in arguments[len(files) :]:
        if removed := _REMOVAL.fullmatch(argument):
            _remove_sources(removed[1], values, overrides)
        else:
            _assign(overrides, _from_argument(argument), once=False)
    for name, value in paths.resolve(overrides, Path()).items():
        values[name] = merged(values.get(name), value)
    return values


def read_mapping(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checked values by dotted key."""

    def plain(value: object) -> object:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, os.PathLike):
            refuse_url(value, _MAPPING)
            return os.fspath(value)
        if hasattr(value, "item"):  # such as NumPy's numbers
            return value.item()
        raise InputError(f"a config holds numbers, text, lists and mappings, not {value!r:.60}")

    text = yaml.safe_dump(msgspec.to_builtins(given, enc_hook=plain), sort_keys=False)
    root, values = _compose(text, _MAPPING), dict[str, Any]()
    _assign(values, _leaves("", root, _MAPPING, lambda _: _MAPPING) if root else iter(()), once=True)
    return values


def read_yaml(text: str, where: str) -> Any:
    root = _compose(text, where)
    return root and _Loader("").construct_document(root)


def build(values: dict[str, Any], *, needs_data: bool = True) -> Config:
    required = [key.name for key in schema.keys().values() if key.default is msgspec.NODEFAULT]
    if needs_data and not any(sources.split_key(name)[1] == "data.train" and values[name] for name in values):
        required.append("data.train")
    if missing := [name for name in required if not values.get(name)]:
        raise InputError(f"{listed(missing)} must be set")
    config = msgspec.convert(schema.nest(sources.gathered(values)), Config)
    checks.check_settings(config)
    if needs_data:
        checks.check_sources_have_data(config)
    return config


def _read_file(given: str | os.PathLike[str]) -> dict[str, Any]:
    refuse_url(given, "the config file")
    path = Path(os.path.expanduser(given))
    values: dict[str, Any] = {}
    _assign(values, _from_file(path), once=True)
    return paths.resolve(values, path.parent)


def merged(before: Any, value: Any) -> Any:
    """Mappings merge, at every depth."""
    if not (isinstance(before, dict) and isinstance(value, dict)):
        return value
    return {**before, **{key: merged(before.get(key), each) for key, each in value.items()}}


def _remove_sources(prefix: str, *found_so_far: dict[str, Any]) -> None:
    """For the argument `sources=null`, or `sources.NAME=null`."""
    keys = [(values, name) for values in found_so_far for name in values if name.startswith(f"{prefix}.")]
    if not keys and prefix != sources.SOURCES:
        raise InputError(f"{_ARGUMENTS}: there is no {prefix} to remove")
    for values, name in keys:
        del values[name]


def _from_file(path: Path) -> Iterator[_Given]:
    root = _compose(unfenced(read_text(path, MAX_CONFIG_BYTES)), str(path))
    if root is not None:
        yield from _leaves("", root, str(path), lambda node: f"{path}, line {node.start_mark.line + 1}")


def _from_argument(argument: str) -> Iterator[_Given]:
    name, _, text = argument.removeprefix("--").partition("=")
    key = schema.keys_beside(name).get(name)
    kind = key.type if key and text not in ("null", "") else None
    if isinstance(kind, types.ListType | types.TupleType) and not text.startswith("["):
        whole = name == "rollout.stop" or _names_one_path(text)  # there, a comma is a comma
        items = [text] if whole else [item.strip() for item in text.split(",")]
        node: yaml.Node | None = yaml.SequenceNode(_LIST, [yaml.ScalarNode(_STRING, item) for item in items])
    elif isinstance(kind, types.StrType):
        node = yaml.ScalarNode(_STRING, text)
    else:
        node = _compose(text, f"the argument {name}")
    yield from _leaves(name, node or yaml.ScalarNode(_NULL, ""), _ARGUMENTS, lambda _: _ARGUMENTS)


def _names_one_path(text: str) -> bool:
    """By itself, as `file.py:function`, or as `model:PATH`."""
    return os.path.exists(text.removeprefix(MODEL_PREFIX)) or os.path.isfile(text.rpartition(":")[0])


def _compose(text: str, where: str) -> yaml.Node | None:
    try:
        root: yaml.Node | None = yaml.compose(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or error
        raise InputError(f"{where}{f', line {mark.line + 1}' if mark else ''}: not valid YAML: {cause}") from None
    pending, count = [root] if root else [], 0
    while pending:
        node, count = pending.pop(), count + 1
        if count > _MOST_NODES:
            raise InputError(f"{where} has more than {_MOST_NODES} values once its aliases are written out")
        if not isinstance(node, yaml.ScalarNode):
            pending += [part for item in node.value for part in (item if isinstance(item, tuple) else (item,))]
    return root


def _leaves(name: str, node: yaml.Node, where: str, locate: Callable[[yaml.Node], str]) -> Iterator[_Given]:
    known = schema.keys_beside(name)
    if name == sources.SOURCES:
        if not (isinstance(node, yaml.MappingNode) or node.tag == _NULL):
            raise InputError(f"{where}: sources is a mapping from each source's name to its keys, not {_shown(node)}")
        yield from _leaves_inside(name, node, locate)
    elif name in known or any(
        name.startswith(f"{key}.") and isinstance(known[key].type, types.DictType) for key in known
    ):
        yield _Given(name, node, where)
    elif name and not any(key.startswith(f"{name}.") for key in known):
        raise InputError(f"{where}: unknown key {name}{_suggestion(name)}")
    elif isinstance(node, yaml.MappingNode):
        yield from _leaves_inside(name, node, locate)
    elif node.tag != _NULL:
        inside = [key for key in known if key.startswith(f"{name}." if name else "")]
        raise InputError(
            f"{where}: {name or 'a config'} is a mapping with the keys {listed(inside, 4)}, not {_shown(node)}"
        )


def _leaves_inside(name: str, node: yaml.Node, locate: Callable[[yaml.Node], str]) -> Iterator[_Given]:
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        yield from _leaves(f"{name}.{key.value}" if name else str(key.value), value, locate(key), locate)


def _suggestion(name: str) -> str:
    prefix, inner = sources.split_key(name)
    if not prefix:
        return f"; did you mean {_nearest(name, list(schema.keys()))}?"
    own = f"a source has no dot in its name, and takes {sources.OWN_KEYS_IN_WORDS}"
    of_the_run = schema.keys()
    if any(f"{key}.".startswith(f"{inner}.") for key in of_the_run):
        return f"; {inner} is the same for all sources, as {own}"
    nearest = _nearest(inner, [sources.split_key(key)[1] for key in schema.keys_beside(name)])
    return f"; did you mean {prefix}.{nearest}? {own.capitalize()}"


def _nearest(name: str, known: list[str]) -> str:
    sections = sorted({key.rpartition(".")[0] for key in known} - {""})
    same_leaf = [key for key in known if key.rpartition(".")[2] == name.rpartition(".")[2]]
    nearest = (
        get_close_matches(name.lower(), [*known, *sections], 1, 0.8)
        or get_close_matches(name, same_leaf, 1, 0)
        or get_close_matches(name.lower(), known, 1, 0)
    )
    return nearest[0]


def _assign(values: dict[str, Any], given: Iterator[_Given], *, once: bool) -> None:
    for name, node, where in given:
        known = schema.keys_beside(name)
        key = known.get(name)
        if key is None:  # one entry of a free mapping
            owner = next(each for each in known if name.startswith(f"{each}."))
            for part in name[len(owner) + 1 :].split(".")[::-1]:
                node = yaml.MappingNode(_MAP, [(yaml.ScalarNode(_STRING, part), node)])
            key = known[owner]
        elif once and name in values:
            raise InputError(f"{where}: {name} is set twice")
        try:
            value = msgspec.convert(_read(key.type, node, key.optional), key.annotation)
            msgspec.msgpack.encode(value)  # workers get it so: no half surrogate pair, no integer beyond 64 bits
            if key.is_size:
                parse_budget(value)
        except (ValueError, KeyError, msgspec.ValidationError, yaml.YAMLError, OverflowError, RecursionError):
            hint = _LISTING_REWARDS if key.is_one_or_several and _has_mapping(node) else ""
            raise InputError(f"{where}: {key.name} must be {key.expects}, not {_shown(node)}{hint}") from None
        if key.is_one_or_several and len(value) == 1:
            (value,) = value
        values[key.name] = merged(values.get(key.name), value)


def _read(kind: types.Type, node: yaml.Node, optional: bool = False) -> Any:
    if isinstance(kind, types.DictType):
        return {} if node.tag == _NULL else msgspec.to_builtins(_Loader("").construct_document(node))
    if isinstance(kind, types.ListType | types.TupleType):
        items = node.value if isinstance(node, yaml.SequenceNode) else [] if node.tag == _NULL else [node]
        return [
            _read(kind.item_type if isinstance(kind, types.ListType) else kind.item_types[0], item) for item in items
        ]
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError
    text: str = node.value
    if node.tag == _NULL and (optional or not isinstance(kind, types.LiteralType)):
        return None
    if isinstance(kind, types.BoolType):
        return _BOOLEANS[text.strip().lower()]
    if isinstance(kind, types.LiteralType):
        return {str(choice): choice for choice in kind.values}[text.strip().lower()]
    if isinstance(kind, types.IntType):
        return int(text) if re.fullmatch(r"\s*[-+]?[\d_]+\s*", text) else _whole(float(text))
    return float(text) if isinstance(kind, types.FloatType) else text


def _has_mapping(node: yaml.Node) -> bool:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return any(isinstance(item, yaml.MappingNode) for item in items)


def _shown(node: yaml.Node) -> str:
    return repr(node.value[:60]) if isinstance(node, yaml.ScalarNode) else f"this {node.id}"  # type: ignore[attr-defined]


def _whole(number: float) -> int:
    if not number.is_integer():
        raise ValueError
    return int(number)
