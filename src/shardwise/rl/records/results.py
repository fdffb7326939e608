"""Read what a reward function or an episode returns."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from shardwise.base.text import encodable

TOTAL = "score"
_LONGEST_NOTE = 1000


class Score(msgspec.Struct, frozen=True):
    total: float
    parts: dict[str, float] = {}
    notes: dict[str, str | None] = {}  # what it returned that is not a number; None for a part that has no value
    logged: dict[str, float] = {}  # through TRL's `log_metric`


class BadResultError(Exception):
    pass


def one_for_each(result: Any, count: int) -> list[Any]:
    """The results in what a function returned for a group."""
    is_sequence = isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping)
    results = list(result) if is_sequence else []
    if len(results) != count:
        raise BadResultError(f"it gave {result!r:.80}, and not one result for each of {count}")
    return results


def score(result: Any) -> Score:
    """Named parts add up, unless one of them is the total. A part that is None does not apply to this sample."""
    if not isinstance(result, Mapping):
        return Score(finite(result, result))
    has_total = TOTAL in result
    parts: dict[str, float] = {}
    notes: dict[str, str | None] = {}
    for key, value in result.items():
        name, found = encodable(str(key)), number(value)
        if value is not None and found is None:
            notes[name] = note(value)
        elif found is None or (has_total and not math.isfinite(found)):  # beside a total it is only logged
            notes[name] = None
        else:
            parts[name] = finite(found, result)
    if has_total:
        parts.pop(TOTAL, None)
        return Score(finite(result[TOTAL], result), parts, notes)
    if not parts or any(each is not None for each in notes.values()):
        raise BadResultError(f"it gave {result!r:.80}, which needs a number as {TOTAL!r}, or numbers alone")
    return Score(finite(sum(parts.values()), result), parts, notes)


def summed(
    results: Mapping[str, Any], weights: Mapping[str, float] | None = None, *, needs_number: bool = True
) -> Score:
    """The score from several functions' results, by name. As under TRL, None and NaN have no part in it."""
    total = Score(0.0)
    for name, result in results.items():
        if result is None or math.isnan(number(result) or 0):
            total = replace(total, notes={**total.notes, name: None})
        else:
            total = with_part(total, name, score(result), weights[name] if weights else 1.0)
    if needs_number and not total.parts:
        raise BadResultError(f"none of its functions gave a number: {dict(results)!r:.200}")
    finite(total.total, results)
    return total


def with_part(total: Score, name: str, own: Score, weight: float) -> Score:
    """Add one reward's score to a sum. Its part shows it as it was given, without the weight."""
    parts = {name: own.total} | {f"{name}/{part}": value for part, value in own.parts.items()}
    notes = {f"{name}/{part}": text for part, text in own.notes.items()}
    return Score(total.total + weight * own.total, total.parts | parts, total.notes | notes, total.logged)


def free_name(name: str, taken: Collection[str]) -> str:
    """The name for a part, with a number if another has it."""
    names = itertools.chain([name], (f"{name}_{count}" for count in itertools.count(2)))
    return next(each for each in names if each not in taken)


def note(value: object) -> str:
    return encodable(str(value)[:_LONGEST_NOTE])


def number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


def finite(value: Any, result: Any) -> float:
    """`result` is the whole that the value came in, for the message."""
    if (found := number(value)) is None or not math.isfinite(found):
        raise BadResultError(f"it gave {result!r:.80}, and not a finite number")
    return found
