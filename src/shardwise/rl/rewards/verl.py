"""What verl scores a row with when it is given no function: a rule chosen by the row's `data_source`."""

import re
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from shardwise.errors import InputError

NAME = "verl"
_GSM8K = "openai/gsm8k"
_MARKED_NUMBER = re.compile(r"#### (-?[0-9.,]+)")
_TAIL = 300


def by_data_source(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> Any:
    if data_source != _GSM8K:
        scorers = import_module("verl.utils.reward_score")
        return scorers.default_compute_score(data_source, solution_str, ground_truth, extra_info)
    numbers = _MARKED_NUMBER.findall(solution_str[-_TAIL:])
    return float(bool(numbers) and numbers[-1].replace(",", "") == str(ground_truth))


def check_source(source: str, where: str) -> None:
    if source != _GSM8K and find_spec("verl") is None:
        raise InputError(
            f"{where}: of verl's scorers only that for {_GSM8K} is built in, and this data_source is {source!r}. "
            "Install verl to use its others, or name a reward function of your own"
        )
