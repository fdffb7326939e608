"""Rows from prompt files. The format is told from the contents, not from the name."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.data import arrow, json_rows, tables
from shardwise.data.limits import MAX_FILE_BYTES
from shardwise.data.settings import DATASET_PREFIX
from shardwise.errors import InputError
from shardwise.text import read_text, unfenced

_PARQUET = b"PAR1"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_JSON = re.compile(json_rows.SPACE + r"(\{|\[\s*([\[{\"\]\d#/]|$))")


class Rows(NamedTuple):
    rows: list[tuple[str, Any]]  # each with its file and its line or row, for messages
    files: list[Path]  # that they came from


def read_rows(source: str, is_header: Callable[[list[str]], bool]) -> Rows:
    """`is_header` tells a table's header from the lines above it."""
    path = Path(source)
    if source.startswith(DATASET_PREFIX) or path.is_dir():
        rows, files = arrow.read_dataset(source)
    else:
        rows, files = _read_file(path, is_header), [path]
    for where, value in rows:
        if not isinstance(value, dict):
            raise InputError(f"{where}: a row must be an object with named columns, not {type(value).__name__}")
    if not rows:
        raise InputError(f"{source} has no rows")
    return Rows(rows, files)


def _read_file(path: Path, is_header: Callable[[list[str]], bool]) -> list[tuple[str, Any]]:
    try:
        with path.open("rb") as file:
            opening = file.read(len(_PARQUET))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if opening == _PARQUET:
        return arrow.read_parquet(path)
    if opening in _WORKBOOKS:
        raise InputError(f"{path} is a workbook or a zip file; save the sheet as CSV")
    text = unfenced(read_text(path, MAX_FILE_BYTES))
    return list(json_rows.read(path, text) if _JSON.match(text) else tables.read(path, text, is_header))
