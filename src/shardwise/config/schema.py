"""The config as a flat list of dotted keys."""

import json
from collections.abc import Iterator
from functools import cache
from operator import attrgetter
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import msgspec
import yaml
from msgspec import inspect as types

from shardwise.base.settings import Positive, Section, doc
from shardwise.config import sources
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
        kind = _bare(types.type_info(self.annotation))
        return isinstance(kind, types.UnionType) and kind.includes_none

    @property
    def is_one_or_several(self) -> bool:
        """Whether a single text stays one, where other lists make a list of it."""
        return isinstance(_bare(types.type_info(self.annotation)), types.UnionType) and not self.optional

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
        if isinstance(kind, types.ListType) and isinstance(_bare(kind.item_type), types.FloatType):
            return "a list of numbers"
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


def keys_beside(name: str) -> dict[str, Key]:
    """The config's keys; or for a name under `sources`, those of its source."""
    prefix, _ = sources.split_key(name)
    if not prefix:
        return keys()
    weight = Key(sources.WEIGHT, Annotated[Positive, doc("its share of the prompts")], 1.0, "")
    own = [weight, *(key for key in keys().values() if sources.may_set(key.name))]
    return {f"{prefix}.{key.name}": key._replace(name=f"{prefix}.{key.name}") for key in own}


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
