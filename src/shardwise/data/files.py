"""Rows from prompt files. The format is told from the contents, not from the name."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shardwise import extras
from shardwise.errors import InputError
from shardwise.text import read_text

MAX_FILE_BYTES = 4 << 30
_PARQUET = b"PAR1"
_SPACE = re.compile(r"[\s\ufeff]*")


class Row(NamedTuple):
    where: str  # for messages: the file and the line or row
    columns: dict[str, Any]


class TypedFloat(float):
    """A JSON number that remembers its spelling, so that an answer of `1.50` stays `1.50`."""

    text: str

    def __new__(cls, text: str) -> "TypedFloat":
        number = super().__new__(cls, text)
        number.text = text
        return number


def read_rows(path: Path) -> list[Row]:
    try:
        with path.open("rb") as file:
            is_parquet = file.read(len(_PARQUET)) == _PARQUET
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    rows = []
    for where, value in _parquet(path) if is_parquet else _json(path):
        if not isinstance(value, dict):
            raise InputError(f"{where}: a row must be an object with named columns, not {type(value).__name__}")
        rows.append(Row(where, value))
    if not rows:
        raise InputError(f"{path} has no rows")
    return rows


def _json(path: Path) -> Iterator[tuple[str, object]]:
    """One value after another, on one line each or not; or a single array."""
    text = read_text(path, MAX_FILE_BYTES)
    decoder = json.JSONDecoder(parse_float=TypedFloat, object_pairs_hook=_without_repeats)
    position, counted, line = _skip_space(text, 0), 0, 1
    while position < len(text):
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            near = text[max(counted, error.pos - 20) : error.pos + 20]
            line = error.lineno if text[counted] == "[" else line
            raise InputError(f"{path}, line {line}: not valid JSON near {near!r}: {error.msg}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: {error}") from None
        position = _skip_space(text, position)
        if isinstance(value, list) and position == len(text) and counted == _skip_space(text, 0):
            yield from ((f"{path}, row {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _skip_space(text: str, position: int) -> int:
    return match.end() if (match := _SPACE.match(text, position)) else position


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in mapping if keys.count(key) > 1)!r} is there twice")
    return mapping


def _parquet(path: Path) -> Iterator[tuple[str, object]]:
    parquet = extras.load("pyarrow.parquet", "parquet", f"reading {path}")
    try:
        rows = parquet.ParquetFile(path).read().to_pylist()
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not a whole parquet file: {error}") from None
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
