"""A user's reward: one function, or a list of them whose results add up."""

import inspect
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from shardwise.base.plugins import Function, name_of
from shardwise.errors import InputError
from shardwise.rl.data import values
from shardwise.rl.records import results
from shardwise.rl.rewards.forms import Caller, Samples
from shardwise.rl.rewards.messages import CallForm, RewardCall, Score, SharedRow
from shardwise.rl.rewards.trl import Logs

Functions = Function | Sequence[Function]


class Reward:
    def __init__(
        self, name: str, functions: Functions, keywords: dict[str, Any], columns: Collection[str] | None
    ) -> None:
        self.is_list = not callable(functions)
        if callable(functions):
            self.callers = {name: Caller(name, functions, keywords, columns)}
        else:
            taken = {keyword for function in functions for keyword in _named_by(function, keywords)}
            if unused := keywords.keys() - taken:
                raise InputError(f"scoring.kwargs: no function in {name} takes {min(unused)}")
            self.callers = {
                own: Caller(f"{own} in {name}", function, _named_by(function, keywords), columns)
                for own, function in zip(_distinct_names(functions), functions, strict=True)
            }
        forms = [caller.form for caller in self.callers.values()]
        self.form = CallForm(
            batched=any(form.batched for form in forms),
            concurrent=any(form.concurrent for form in forms),
            reads=frozenset(field for form in forms for field in form.reads),
        )


class Scoring:
    """The calls for one task. Making it makes them; those in `awaited` must be awaited before there are scores."""

    def __init__(self, reward: Reward, task: RewardCall, row: SharedRow) -> None:
        self._reward, self._logs = reward, Logs()
        self._calls: list[tuple[str, int, Any]] = []  # the function's name, the number of samples, and its result
        for name, caller in reward.callers.items():
            size = len(task.completions) if caller.form.batched else 1
            for start in range(0, len(task.completions), size):
                completions = task.completions[start : start + size]
                samples = Samples(completions, values.decode(row.columns), row.source, task.moment, self._logs)
                self._calls.append((name, size, caller.call(samples)))
        self.awaited = [result for _, _, result in self._calls if inspect.isawaitable(result)]

    def scores(self, resolved: Sequence[Any]) -> list[Score]:
        """`resolved` has what each of `awaited` gave."""
        by_function: dict[str, list[Any]] = {name: [] for name in self._reward.callers}
        later = iter(resolved)
        for name, count, result in self._calls:
            final = next(later) if inspect.isawaitable(result) else result
            by_function[name] += self._reward.callers[name].by_sample(final, count)
        scores = []
        for of_sample in zip(*by_function.values(), strict=True):
            if self._reward.is_list:
                scores.append(results.summed(dict(zip(by_function, of_sample, strict=True))))
            else:
                scores.append(results.score(of_sample[0]))
        return self._logs.added_to(scores)


def _distinct_names(functions: Sequence[Function]) -> list[str]:
    seen: Counter[str] = Counter()
    names = []
    for name in map(name_of, functions):
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return names


def _named_by(function: Function, keywords: dict[str, Any]) -> dict[str, Any]:
    """Those of the keywords that one function of a list takes."""
    parameters = inspect.signature(function).parameters
    if any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
        return keywords
    return {name: value for name, value in keywords.items() if name in parameters}
