"""Undo what Arrow does to nested rows, so that they read as they would from JSON."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from shardwise.rl.data.json_rows import TypedFloat
from shardwise.rl.data.values import Sparse

Convert = Callable[[Any], Any]
_Place = tuple[str, ...]  # the keys that lead to a value

_EXACT_INTEGERS = 2**53


class StoredFloat(float):
    """A whole number that is stored as a float, and may have been written as an integer."""

    __slots__ = ()


def converter(kind: Any) -> Convert:
    """A function from what pyarrow gives for a value of this type, if it is not null, to a row's value."""
    import pyarrow
    from pyarrow import types

    if isinstance(kind, pyarrow.BaseExtensionType):
        known: dict[str, Convert] = {"arrow.json": _from_json, "arrow.uuid": str}
        return known.get(kind.extension_name, _unchanged)
    if types.is_struct(kind):
        return _struct_converter(list(kind))
    if types.is_map(kind):
        return _map_converter(converter(kind.key_type), converter(kind.item_type))
    if types.is_dictionary(kind):
        return converter(kind.value_type)
    if hasattr(kind, "value_field"):  # each of the many kinds of list
        convert = converter(kind.value_type)
        return lambda items: [None if item is None else convert(item) for item in items]
    if types.is_float64(kind):
        return _from_float
    if types.is_floating(kind):  # widened as it is, a float32 of 0.1 would be 0.10000000149011612
        narrow = np.dtype(f"float{kind.bit_width}").type
        return lambda number: _from_float(float(str(narrow(number))))
    if types.is_decimal(kind):
        return lambda number: format(number, "f")
    return str if types.is_temporal(kind) else _unchanged


def narrowed(cells: Sequence[Any]) -> list[Any] | None:
    """A column with its widened integers given back, or None if it has none.

    Integers become floats beside a fraction, and in pandas beside a missing cell. Floats that are all whole stay.
    """
    leaves = [leaf for cell in cells for leaf in _leaves(cell, ())]
    whole = {place for place, value in leaves if type(value) is StoredFloat}
    widened = whole & {place for place, value in leaves if value is None or type(value) is float}
    return [_narrow(cell, (), widened) for cell in cells] if widened else None


def _leaves(value: object, place: _Place) -> Iterator[tuple[_Place, object]]:
    if isinstance(value, dict):
        for name, field in value.items():
            yield from _leaves(field, (*place, name))
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, place)
    elif not isinstance(value, str):
        yield place, value


def _narrow(value: Any, place: _Place, widened: set[_Place]) -> Any:
    if isinstance(value, dict):
        value.update({name: _narrow(field, (*place, name), widened) for name, field in value.items()})
    elif isinstance(value, list):
        value[:] = [_narrow(item, place, widened) for item in value]
    elif type(value) is StoredFloat and place in widened:
        return int(value)
    return value


def _struct_converter(fields: list[Any]) -> Convert:
    from pyarrow import types

    converters = {field.name: converter(field.type) for field in fields}
    if len(converters) < len(fields):
        raise ValueError(f"two columns are called {Counter(field.name for field in fields).most_common(1)[0][0]!r}")
    # No object gave such a field a value, so it is there because it was written as null.
    written_nulls = {field.name for field in fields if types.is_null(field.type)}

    def convert(stored: dict[str, Any]) -> dict[str, Any]:
        kept, nulls = {}, []
        for name, value in stored.items():
            if value is not None:
                kept[name] = converters[name](value)
            elif name in written_nulls:
                kept[name] = None
            else:
                nulls.append(name)
        return Sparse(kept, nulls) if nulls else kept

    return convert


def _map_converter(convert_key: Convert, convert_item: Convert) -> Convert:
    def convert(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
        mapping = {str(convert_key(key)): None if item is None else convert_item(item) for key, item in pairs}
        if len(mapping) < len(pairs):
            raise ValueError("a map has a key twice")
        return mapping

    return convert


def _from_float(number: float) -> float:
    return StoredFloat(number) if number.is_integer() and abs(number) <= _EXACT_INTEGERS else number


def _from_json(text: str) -> Any:
    return json.loads(text, parse_float=TypedFloat)


def _unchanged(value: Any) -> Any:
    return value
