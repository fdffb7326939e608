"""Limits on prompt files: above what real ones need, and low enough that a bad one is refused at once."""

from shardwise.base.sizes import format_bytes
from shardwise.errors import InputError

MAX_FILE_BYTES = 4 << 30
MAX_ROW_BYTES = 64 << 20
MAX_NESTING = 100
MAX_IMAGE_PIXELS = 80_000_000


def too_large(where: str) -> InputError:
    return InputError(f"{where}: the row is larger than the limit of {format_bytes(MAX_ROW_BYTES)}")


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: the row is nested deeper than the limit of {MAX_NESTING} levels")


def check_nesting(row: object, where: str) -> None:
    level = [row]
    for _ in range(MAX_NESTING + 1):
        containers = (each.values() if isinstance(each, dict) else each for each in level)
        level = [inner for each in containers for inner in each if isinstance(inner, dict | list)]  # type: ignore[attr-defined]
        if not level:
            return
    raise too_deep(where)
