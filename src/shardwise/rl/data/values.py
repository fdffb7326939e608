"""The values in a row: JSON's, and bytes. Here they are looked up, checked, and encoded for a reward worker."""

import ast
import base64
import contextlib
import json
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from shardwise.errors import InputError

_BYTES, _NULLS = "\0bytes", "\0nulls"  # keys that mark what JSON has no form for


class Sparse(dict[str, Any]):
    """An object without its null fields, as Arrow gives every object the fields of all the others.

    It equals the object that was written, and a null field that is asked for by name is still None.
    """

    def __init__(self, fields: dict[str, Any], nulls: Iterable[str]) -> None:
        super().__init__(fields)
        self.nulls = tuple(nulls)

    def __missing__(self, name: str) -> None:
        if name not in self.nulls:
            raise KeyError(name)


def with_fields(original: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """An object of the original's kind, which has these fields."""
    return Sparse(fields, original.nulls) if isinstance(original, Sparse) else fields


def structured(cell: object) -> Any:
    """The list or object that a cell holds as text, in JSON or as pandas prints it; otherwise the cell itself."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    with (
        contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        if isinstance(value := ast.literal_eval(cell.strip()), list | dict):
            return value
    return cell


def look_up(row: dict[str, Any], column: str) -> Any:
    """A column's value, or None. `a.b` looks inside `a`, at any depth."""
    if column in row:
        return row[column]
    outer, dot, inner = column.partition(".")
    value = structured(row.get(outer)) if dot else None
    return look_up(value, inner) if isinstance(value, dict) else None


def replace(row: dict[str, Any], column: str, value: object) -> None:
    """Change what `look_up` finds, or with None remove it. What lies inside a text stays."""
    outer, _, inner = column.partition(".")
    if column in row and value is None:
        del row[column]
    elif column in row:
        row[column] = value
    elif isinstance(row.get(outer), dict):
        replace(row[outer], inner, value)


def texts_in(value: object) -> Iterator[str]:
    """Every string in a value, its keys too."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            pending += value


def check_unicode(value: object, what: str, where: str) -> None:
    """JSON can spell half of a surrogate pair, which is no character, and cannot be tokenised or sent."""
    if value is None or (isinstance(value, str) and value.isascii()):
        return
    for text in texts_in(value):
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{where}: {what} has half of a surrogate pair, {text[error.start]!a}") from None


def encode(row: dict[str, Any]) -> str:
    """As JSON, which unlike MessagePack holds any integer and any string."""
    return json.dumps(_marked(row), default=str)


def decode(text: str) -> dict[str, Any]:
    row: dict[str, Any] = json.loads(text, object_hook=_unmarked)
    return row


def _marked(value: object) -> object:
    if isinstance(value, bytes):
        return {_BYTES: base64.b64encode(value).decode()}
    if isinstance(value, list):
        return [_marked(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {name: _marked(field) for name, field in value.items()}
    if isinstance(value, Sparse):
        fields[_NULLS] = value.nulls
    return fields


def _unmarked(fields: dict[str, Any]) -> object:
    if _BYTES in fields:
        return base64.b64decode(fields[_BYTES])
    nulls = fields.pop(_NULLS, None)
    return fields if nulls is None else Sparse(fields, nulls)
