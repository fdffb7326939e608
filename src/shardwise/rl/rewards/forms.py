"""Call a reward function in the way that its parameters ask for."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from shardwise.errors import InputError, listed
from shardwise.rl.data import values
from shardwise.rl.rewards import results
from shardwise.rl.rewards.messages import CallForm, Moment
from shardwise.rl.rewards.trl import Logs, TrainerState


class Samples(NamedTuple):
    """What one call is about: a group, or one sample of it."""

    completions: list[str]
    tokens: list[tuple[int, ...]]
    row: dict[str, Any]
    source: str
    moment: Moment
    logs: Logs


class Caller:
    """`columns` are those of any row, if they are known. A function that could never be called is refused."""

    def __init__(
        self, name: str, function: Callable[..., Any], keywords: dict[str, Any], columns: Collection[str] | None
    ) -> None:
        self._function, self._keywords, self._columns = function, keywords, columns or ()
        try:
            self._signature = inspect.signature(function)
        except ValueError as error:
            raise InputError(f"reward: {name} cannot be used: {error}") from None
        self._takes_any = any(each.kind == each.VAR_KEYWORD for each in self._signature.parameters.values())
        self._offer = self._choose_offer(name)
        if self._offer and columns is not None:
            self._check_offer(name, self._offer)
        self.form = CallForm(self._offer not in (None, _as_verl), _is_async(function))

    def call(self, samples: Samples) -> Any:
        """The function's result, which may have to be awaited."""
        if self._offer is None:
            return self._function(samples.completions[0], samples.row, **self._keywords)
        return self._function(**self._taken(self._offer(samples)))

    def by_sample(self, result: Any, count: int) -> list[Any]:
        """A call's result, as one for each of its samples."""
        if self.form.batched:
            return results.one_for_each(result, count)
        if self._offer is _as_verl and results.number(result) is not None:
            return [{results.TOTAL: results.finite(result, result), "acc": result}]  # as verl names it, for filters
        return [result]

    def _choose_offer(self, name: str) -> Callable[[Samples], dict[str, Any]] | None:
        """What makes the arguments that it may take by name; or None, for `(completion, row)`."""
        names = self._signature.parameters.keys()
        if "solution_str" in names:
            return _as_verl
        if "solution_strs" in names:
            return _as_verl_batch
        if "completions" in names:
            return _as_batch if "rows" in names else self._as_trl
        if names & {"completion_ids", "prompts"} and "row" not in names:
            return self._as_trl
        try:
            self._signature.bind("", {}, **self._keywords)
        except TypeError as error:
            if self._takes_any and len(names) == 1:
                return self._as_trl
            raise InputError(f"reward: {name} cannot be called with (completion, row): {error}") from None
        return None

    def _check_offer(self, name: str, offer: Callable[[Samples], dict[str, Any]]) -> None:
        offered = offer(Samples([""], [()], {"prompt": ""}, "", Moment(), Logs()))
        try:
            self._signature.bind(**self._taken(offered))
        except TypeError as error:
            raise InputError(
                f"reward: {name} cannot be called: {error}. "
                f"It can be given scoring.kwargs, and {listed(sorted(offered), 30):.1000}"
            ) from None

    def _taken(self, offered: dict[str, Any]) -> dict[str, Any]:
        names = self._signature.parameters
        return {name: value for name, value in offered.items() if self._takes_any or name in names} | self._keywords

    def _as_trl(self, samples: Samples) -> dict[str, Any]:
        """Each column is a list, with None where the row lacks it. The completions of a conversation are messages."""
        row, count = samples.row, len(samples.completions)
        columns = {name: [row.get(name)] * count for name in (*row, *self._columns)}
        completions: list[Any] = list(samples.completions)
        if not isinstance(row["prompt"], str):
            completions = [[{"role": "assistant", "content": text}] for text in completions]
        prompts = columns.pop("prompt")
        return {
            **columns,
            "prompts": prompts,
            "completions": completions,
            "completion_ids": list(map(list, samples.tokens)),
            "trainer_state": TrainerState.at(samples.moment),
            "log_metric": samples.logs.log_metric,
            "log_extra": samples.logs.log_extra,
        }


def _as_batch(samples: Samples) -> dict[str, Any]:
    return {"completions": list(samples.completions), "rows": [samples.row] * len(samples.completions)}


def _as_verl(samples: Samples) -> dict[str, Any]:
    extra = _extra_info(samples.row)
    extra.update(num_turns=2, rollout_reward_scores={})
    return {
        "data_source": samples.source,
        "solution_str": samples.completions[0],
        "ground_truth": samples.row.get("answer"),
        "extra_info": extra,
    }


def _as_verl_batch(samples: Samples) -> dict[str, Any]:
    count = len(samples.completions)
    return {
        "data_sources": [samples.source] * count,
        "solution_strs": list(samples.completions),
        "ground_truths": [samples.row.get("answer")] * count,
        "extra_infos": [_extra_info(samples.row)] * count,
    }


def _extra_info(row: Mapping[str, Any]) -> Any:
    return values.structured(row.get("extra_info")) or {}


def _is_async(function: Callable[..., Any]) -> bool:
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
