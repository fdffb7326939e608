"""Byte counts as people write them."""

import re

from shardwise.errors import InputError

DEFAULT_BUDGET = "256MiB"
WIDEST_ELEMENT = 8
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_budget(budget: int | str) -> int:
    """Bytes in `4096`, `"256MiB"` or `"2GB"`."""
    match = _SIZE.fullmatch(str(budget).strip())
    if not match:
        raise InputError(f"{budget!r} is not a size; write it like 4096, 256MiB or 2GB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    size = int(float(number) * (1024 if binary else 1000) ** power)
    if size < WIDEST_ELEMENT:
        raise InputError(f"a budget of {budget!r} is too small; the least is {WIDEST_ELEMENT} bytes")
    return size


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"
