"""Rows from prompt files. The format is told from the contents, not from the name."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from shardwise.base.plugins import passed_from_python
from shardwise.base.text import read_text, unfenced
from shardwise.errors import InputError
from shardwise.rl.data import arrow, json_rows, passed, tables
from shardwise.rl.data.limits import MAX_FILE_BYTES
from shardwise.rl.data.settings import DATASET_PREFIX

_PARQUET = b"PAR1"
_JSON = re.compile(json_rows.SPACE + r"(\{|\[\s*([\[{\"\]\d#/]|$))")


class Rows(NamedTuple):
    rows: list[tuple[str, Any]]  # each with its file and its line or row, for messages
    files: Sequence[Path | str]  # that they came from; for rows passed from Python, their digest
    format: Literal["json", "table", "arrow"]


def read_rows(source: str, expected: tables.Expected) -> Rows:
    """`expected` tells a table's header from the lines above it."""
    path = Path(source)
    if source in passed_from_python:
        given = passed.read_passed(source)
        found = Rows(given.rows, [given.digest], given.format)
    elif source.startswith(DATASET_PREFIX) or path.is_dir():
        found = Rows(*arrow.read_dataset(source), format="arrow")
    else:
        found = _read_file(path, expected)
    for where, value in found.rows:
        if not isinstance(value, dict):
            raise InputError(f"{where}: a row must be an object with named columns, not {type(value).__name__}")
    if not found.rows:
        raise InputError(f"{source} has no rows")
    return found


def _read_file(path: Path, expected: tables.Expected) -> Rows:
    try:
        with path.open("rb") as file:
            opening = file.read(len(_PARQUET))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if opening == _PARQUET:
        return Rows(arrow.read_parquet(path), [path], format="arrow")
    text = unfenced(read_text(path, MAX_FILE_BYTES))
    if _JSON.match(text):
        return Rows(list(json_rows.read(path, text)), [path], format="json")
    return Rows(list(tables.read(path, text, expected)), [path], format="table")
