"""Rewards that compare a completion with the row's answer."""

import re
from collections.abc import Callable
from decimal import Decimal
from importlib import import_module

from shardwise.errors import InputError

# A minus counts only where it cannot be a subtraction, and a comma only between groups of three.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def exact_match(completion: str, answer: str) -> float:
    return float(completion.strip() == answer.strip())


def contains(completion: str, answer: str) -> float:
    return float(answer.strip() in completion)


def last_number(completion: str, answer: str) -> float:
    return float(find_last_number(completion) == find_last_number(answer))


def math_verify(completion: str, answer: str) -> float:
    checker = import_module("math_verify")
    final = answer.rpartition("####")[2].strip()
    expected = checker.parse(final if "$" in final or "\\boxed" in final else f"${final}$")
    return float(checker.verify(expected, checker.parse(completion)))


def nothing(completion: str, answer: str) -> float:
    return 0.0


BUILT_IN: dict[str, Callable[[str, str], float]] = {
    "exact_match": exact_match,
    "contains": contains,
    "last_number": last_number,
    "math_verify": math_verify,
    "none": nothing,
}


def check_answer(reward: str, answer: object, where: str) -> None:
    if reward == "none":
        return
    if not isinstance(answer, str) or not answer.strip():
        raise InputError(f"{where}: the reward {reward} needs an answer, as text or a number (data.answer_column)")
    if reward == "last_number" and not _NUMBER.search(answer):
        raise InputError(f"{where}: the reward last_number needs a number in the answer, not {answer[:40]!r}")


def find_last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None
