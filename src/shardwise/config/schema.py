"""The config as a flat list of dotted keys."""

import json
from collections.abc import Iterator
from functools import cache
from operator import attrgetter
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import msgspec
import yaml
from msgspec import inspect as types

from shardwise.base.settings import Section
from shardwise.config.sections import Config


class Key(NamedTuple):
    name: str
    annotation: Any
    default: Any  # `msgspec.NODEFAULT` if it is required
    description: str

    @property
    def type(self) -> types.Type:
        """Without `None` and without metadata."""
        kind = _bare(types.type_info(self.annotation))
        if isinstance(kind, types.UnionType):
            return next(_bare(each) for each in kind.types if not isinstance(each, types.NoneType))
        return kind

    @property
    def optional(self) -> bool:
        return isinstance(_bare(types.type_info(self.annotation)), types.UnionType)

    @property
    def is_size(self) -> bool:
        return any(meta.extra for meta in get_args(self.annotation)[1:])

    @property
    def expects(self) -> str:
        kind = self.type
        if isinstance(kind, types.LiteralType):
            return " or ".join(map(str, kind.values))
        if isinstance(kind, types.IntType | types.FloatType):
            noun = "a whole number" if isinstance(kind, types.IntType) else "a number"
            if kind.ge is not None and kind.ge < 0:
                return noun
            bounds = f"above {kind.gt:g}" if kind.gt is not None else f"from {kind.ge:g}"
            return f"{noun} {bounds}" + (" to 1" if kind.le == 1 else "")
        if isinstance(kind, types.ListType) and isinstance(kind.item_type, types.LiteralType):
            return f"a list of {' and '.join(map(str, kind.item_type.values))}"
        nouns = {types.BoolType: "true or false", types.ListType: "text, or a list of it", types.DictType: "a mapping"}
        nouns[types.TupleType] = "two numbers from 0 to below 1"
        return "a size, such as 256MiB" if self.is_size else nouns.get(type(kind), "text")

    @property
    def shown_default(self) -> str:
        if self.default is msgspec.NODEFAULT:
            return "required"
        return self.default if isinstance(self.default, str) else json.dumps(self.default)


@cache
def keys() -> dict[str, Key]:
    return {key.name: key for key in _walk(Config, "")}


def flatten(config: Config) -> dict[str, Any]:
    return {name: attrgetter(name)(config) for name in keys()}


def nest(values: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in values.items():
        *sections, leaf = name.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[leaf] = value
    return tree


def as_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(nest(msgspec.to_builtins(values)), sort_keys=False, allow_unicode=True)


def _walk(section: type[Section], prefix: str) -> Iterator[Key]:
    hints = get_type_hints(section, include_extras=True)
    for field in msgspec.structs.fields(section):
        annotation = hints[field.name]
        if get_origin(annotation) is Annotated:
            default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
            yield Key(prefix + field.name, annotation, default, get_args(annotation)[-1].description)
        else:
            yield from _walk(annotation, f"{prefix}{field.name}.")


def _bare(kind: types.Type) -> types.Type:
    return kind.type if isinstance(kind, types.Metadata) else kind
