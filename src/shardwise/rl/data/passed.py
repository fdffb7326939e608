"""Rows that a program passes: a `datasets.Dataset`, or a list of mappings."""

import io
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import xxhash

from shardwise.base import plugins
from shardwise.errors import InputError
from shardwise.rl.data import arrow, limits


class PassedRows(NamedTuple):
    rows: list[tuple[str, Any]]  # each with its place, for messages
    digest: str  # of their contents, by which a resume knows them
    format: Literal["json", "arrow"]


def read_passed(name: str) -> PassedRows:
    """A copy of the rows that a config knows as `name`, in plain values."""
    given = plugins.passed_from_python[name]
    # A transform runs only as a dataset's rows are taken one by one.
    stored = plugins.is_dataset(given) and given.format["type"] != "custom"
    rows = arrow.rows_of_dataset(name, given) if stored else _copied(name, given)
    digest = xxhash.xxh3_64()
    for _, row in rows:
        digest.update(repr(row).encode(errors="backslashreplace"))
    return PassedRows(rows, digest.hexdigest(), "arrow" if stored else "json")


def _copied(name: str, given: Sequence[Any]) -> list[tuple[str, Any]]:
    rows = []
    for number, row in enumerate(given, 1):
        where = f"{name}, row {number}"
        try:
            plain = msgspec.to_builtins(row, builtin_types=(bytes,), enc_hook=_plain)
            size = len(msgspec.msgpack.encode(plain))
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise InputError(f"{where}: {error}") from None
        if size > limits.MAX_ROW_BYTES:
            raise limits.too_large(where)
        rows.append((where, plain))
    return rows


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # arrays and tensors, and their numbers
        return value.tolist()
    if type(value).__module__.startswith("PIL."):
        file = io.BytesIO()
        value.convert("RGB" if value.mode == "CMYK" else value.mode).save(file, "PNG")
        return file.getvalue()
    raise TypeError(f"a row holds text, numbers, images, lists and mappings, not a {type(value).__name__}")
