"""JSON values one after another, on one line each or not; or the items of an array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwise.errors import InputError
from shardwise.rl.data import limits

SPACE = r"[\s\ufeff]*(?:(?:#|//).*(?:\n|\Z)[\s\ufeff]*)*"  # between rows, with any comment lines
_SPACE = re.compile(SPACE)


class TypedFloat(float):
    """A JSON number that remembers its spelling, so that an answer of `1.50` stays `1.50`."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> "TypedFloat":
        number = super().__new__(cls, text)
        number.text = text
        return number


def read(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    decode = json.JSONDecoder(parse_float=TypedFloat, object_pairs_hook=_without_repeats).raw_decode
    name, start, counted, line, number = str(path), _skip_space(text, 0), 0, 1, 0
    if in_array := text.startswith("[", start):
        start = _skip_space(text, start + 1)
    while start < len(text) and not (in_array and text[start] == "]"):
        line, counted, number = line + text.count("\n", counted, start), start, number + 1
        where = f"{name}, row {number} (line {line})" if in_array else f"{name}, line {line}"
        try:
            value, end = decode(text, start)
        except json.JSONDecodeError as error:
            near = text[max(start, error.pos - 20) : error.pos + 20]
            raise InputError(f"{where}: not valid JSON near {near!r}: {error.msg}") from None
        except RecursionError:
            raise limits.too_deep(where) from None
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None
        if end - start > 2 * limits.MAX_NESTING:  # a shorter row can pass no limit
            if end - start > limits.MAX_ROW_BYTES:
                raise limits.too_large(where)
            if text.count("[", start, end) + text.count("{", start, end) > limits.MAX_NESTING:
                limits.check_nesting([value], where)
        yield where, value
        start = _skip_space(text, end)
        if in_array and text.startswith(",", start):
            start = _skip_space(text, start + 1)
    if in_array and start == len(text):
        raise InputError(f"{path} is cut short: its array has no end")
    if in_array and _skip_space(text, start + 1) < len(text):
        raise InputError(f"{path}: more follows its array; a row must be an object with named columns")


def _skip_space(text: str, position: int) -> int:
    return _SPACE.match(text, position).end()  # type: ignore[union-attr]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        seen: set[str] = set()
        repeated = next(key for key, _ in pairs if key in seen or seen.add(key))  # type: ignore[func-returns-value]
        raise ValueError(f"the key {repeated!r} is there twice")
    return mapping
