"""Checks on what callers pass to a Publisher or a Subscriber."""

import operator
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

from shardwise.errors import InputError

_LONGEST_WAIT = 1e7


def whole_number(name: str, value: Any, least: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if not least <= number < 2**63:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return number


def seconds(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not float(value) >= 0:
        raise InputError(f"{name} must be a number of seconds, 0 or more, not {value!r}")
    return min(float(value), _LONGEST_WAIT)


def one_of(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def names_a_store(address: object) -> bool:
    """Whether an address is meant as a URL, though perhaps not one that a store takes."""
    return isinstance(address, str) and "://" in address


def refuse_with_a_store(given: Mapping[str, object]) -> None:
    """Raise for the first of these options that is in use. All need a connection."""
    for option, in_use in given.items():
        if in_use:
            raise InputError(f"{option} needs a connection, so it cannot be used with a URL for an address")
