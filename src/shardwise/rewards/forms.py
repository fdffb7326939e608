"""Call a reward function in the way that its parameters ask for, and read what it returns."""

import inspect
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from shardwise.errors import InputError
from shardwise.rewards.messages import Form, Score, Task

TOTAL = "score"


class BadResultError(Exception):
    pass


class Caller:
    def __init__(self, name: str, function: Callable[..., Any], keywords: dict[str, Any]) -> None:
        self._function, self._keywords = function, keywords
        self._signature = inspect.signature(function)
        names = list(self._signature.parameters)
        self._takes_any = any(each.kind == each.VAR_KEYWORD for each in self._signature.parameters.values())
        if "solution_str" in names:
            self._call = self._as_verl
        elif "solution_strs" in names:
            self._call = self._as_verl_batch
        elif "completions" in names:
            self._call = self._as_batch if "rows" in names else self._as_trl
        else:
            self._call = self._as_plain
            try:
                self._signature.bind("", {}, **keywords)
            except TypeError as error:
                raise InputError(f"reward: {name} cannot be called with (completion, row): {error}") from None
        is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.form = Form(self._call not in (self._as_plain, self._as_verl), is_async)

    def call(self, task: Task) -> Any:
        """The function's result, which may have to be awaited."""
        return self._call(task, json.loads(task.row))

    def scores(self, result: Any, task: Task) -> list[Score]:
        if self._call == self._as_verl and not isinstance(result, Mapping):
            result = {TOTAL: _finite(result, result), "acc": result}  # as verl names it, for filters
        if not self.form.batched:
            return [_score(result)]
        if isinstance(result, str | Mapping) or not hasattr(result, "__len__") or len(result) != len(task.completions):
            raise BadResultError(f"it gave {result!r:.80}, and not one result for each of {len(task.completions)}")
        return list(map(_score, result))

    def _as_plain(self, task: Task, row: dict[str, Any]) -> Any:
        return self._function(task.completions[0], row, **self._keywords)

    def _as_batch(self, task: Task, row: dict[str, Any]) -> Any:
        return self._by_name(completions=task.completions, rows=[row] * len(task.completions))

    def _as_trl(self, task: Task, row: dict[str, Any]) -> Any:
        """Each column is a list, and the completions of a conversation are messages."""
        columns = {name: [value] * len(task.completions) for name, value in row.items()}
        chat = not isinstance(row["prompt"], str)
        completions = [[{"role": "assistant", "content": text}] if chat else text for text in task.completions]
        ours = {"prompts": columns.pop("prompt"), "completions": completions}
        return self._by_name(**{**columns, **ours, "completion_ids": list(map(list, task.tokens))})

    def _as_verl(self, task: Task, row: dict[str, Any]) -> Any:
        return self._by_name(
            data_source=task.source,
            solution_str=task.completions[0],
            ground_truth=row.get("answer"),
            extra_info={**(row.get("extra_info") or {}), "num_turns": 2, "rollout_reward_scores": {}},
        )

    def _as_verl_batch(self, task: Task, row: dict[str, Any]) -> Any:
        n = len(task.completions)
        return self._by_name(
            data_sources=[task.source] * n,
            solution_strs=task.completions,
            ground_truths=[row.get("answer")] * n,
            extra_infos=[row.get("extra_info") or {}] * n,
        )

    def _by_name(self, **offered: Any) -> Any:
        taken = {
            name: value for name, value in offered.items() if self._takes_any or name in self._signature.parameters
        }
        return self._function(**taken, **self._keywords)


def _score(result: Any) -> Score:
    """Named parts add up, unless one of them is the total."""
    if not isinstance(result, Mapping):
        return Score(_finite(result, result))
    parts = {str(name): _finite(value, result) for name, value in result.items() if _number(value) is not None}
    notes = {str(name): str(value)[:1000] for name, value in result.items() if str(name) not in parts}
    if TOTAL not in parts and (notes or not parts):
        raise BadResultError(f"it gave {result!r:.80}, which needs a number as {TOTAL!r}, or numbers alone")
    total = parts.pop(TOTAL) if TOTAL in parts else _finite(sum(parts.values()), result)
    return Score(total, parts, notes)


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


def _finite(value: Any, result: Any) -> float:
    if (number := _number(value)) is None or not math.isfinite(number):
        raise BadResultError(f"it gave {result!r:.80}, and not a finite number")
    return number
