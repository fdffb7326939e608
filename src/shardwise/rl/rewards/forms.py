"""Call a reward function in the way that its parameters ask for."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from shardwise.base.plugins import is_async
from shardwise.errors import InputError, listed
from shardwise.rl.data import values
from shardwise.rl.records import results
from shardwise.rl.rewards.messages import CallForm, Completion, Moment
from shardwise.rl.rewards.trl import Logs, TrainerState, replies_in

_MESSAGES, _ENVIRONMENTS = "messages", "environments"


class Samples(NamedTuple):
    """What one call is about: a group, or one sample of it."""

    completions: list[Completion]
    row: dict[str, Any]
    source: str
    moment: Moment
    logs: Logs
    answer: str = ""  # as it was typed

    @property
    def texts(self) -> list[str]:
        return [completion.text for completion in self.completions]


class BuiltInCaller:
    """Calls a reward that compares a completion with the answer."""

    form = CallForm(batched=False, concurrent=False)

    def __init__(self, compare: Callable[[str, str], float]) -> None:
        self._compare = compare

    def call(self, samples: Samples) -> float:
        return self._compare(samples.completions[0].text, samples.answer)

    def by_sample(self, result: float, count: int) -> list[float]:
        return [result]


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
        self._takes_messages = _MESSAGES in self._signature.parameters and _MESSAGES not in keywords
        self._offer = self._choose_offer(name)
        if self._offer and columns is not None:
            self._check_offer(name, self._offer)
        self.form = CallForm(self._offer not in (None, _as_verl), is_async(function), self._fields_read())

    def call(self, samples: Samples) -> Any:
        """The function's result, which may have to be awaited."""
        if self._offer is None:
            completion = samples.completions[0]
            return self._function(completion.text, samples.row, **self._conversation(completion), **self._keywords)
        return self._function(**self._taken(self._offer(samples)))

    def by_sample(self, result: Any, count: int) -> list[Any]:
        """A call's result, as one for each of its samples."""
        if self.form.batched:
            return results.one_for_each(result, count)
        if self._offer is _as_verl and results.number(result) is not None:
            return [{results.TOTAL: results.finite(result, result), "acc": result}]  # as verl names it, for filters
        return [result]

    def _conversation(self, completion: Completion) -> dict[str, Any]:
        """The argument `messages`. After a single reply, a parameter of that name keeps its default if it has one."""
        if not self._takes_messages:
            return {}
        is_optional = self._signature.parameters[_MESSAGES].default is not inspect.Parameter.empty
        return {} if is_optional and not completion.of_agent else {_MESSAGES: copy.deepcopy(completion.messages)}

    def _fields_read(self) -> frozenset[str]:
        if self._offer is None:
            return frozenset(["messages"] if self._takes_messages else [])
        if self._offer is _as_verl:
            return frozenset(["messages", "state"])
        if self._offer is _as_verl_batch:
            return frozenset(["state"])
        if self._offer != self._as_trl:
            return frozenset()
        fields = {"completions": "messages", "completion_ids": "tokens", _ENVIRONMENTS: "state"}
        names = self._signature.parameters
        return frozenset(field for name, field in fields.items() if self._takes_any or name in names)

    def _choose_offer(self, name: str) -> Callable[[Samples], dict[str, Any]] | None:
        """What makes the arguments that it may take by name; or None, for `(completion, row)`."""
        names = self._signature.parameters.keys()
        if "solution_str" in names:
            return _as_verl
        if "solution_strs" in names:
            return _as_verl_batch
        if "completions" in names:
            return _as_batch if "rows" in names else self._as_trl
        if names & {"completion_ids", "prompts", _ENVIRONMENTS} and "row" not in names:
            return self._as_trl
        try:
            self._signature.bind("", {}, **self._conversation(Completion("")), **self._keywords)
        except TypeError as error:
            if self._takes_any and len(names) == 1:
                return self._as_trl
            raise InputError(
                f"reward: {name} cannot be called with (completion, row): {error}. A third parameter may be `messages`"
            ) from None
        return None

    def _check_offer(self, name: str, offer: Callable[[Samples], dict[str, Any]]) -> None:
        offered = offer(Samples([Completion("", state={})], {"prompt": ""}, "", Moment(), Logs()))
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
        completions: list[Any] = samples.texts
        if isinstance(row.get("prompt"), list):
            completions = [replies_in(completion, row["prompt"]) for completion in samples.completions]
        prompts = columns.pop("prompt", [None] * count)
        states = [each.state for each in samples.completions if each.state is not None]
        if states:
            columns[_ENVIRONMENTS] = [SimpleNamespace(**state) for state in states]
        return {
            **columns,
            "prompts": prompts,
            "completions": completions,
            "completion_ids": [[] if each.tokens is None else each.tokens.tolist() for each in samples.completions],
            "trainer_state": TrainerState.at(samples.moment),
            "log_metric": samples.logs.log_metric,
            "log_extra": samples.logs.log_extra,
        }


def _as_batch(samples: Samples) -> dict[str, Any]:
    return {"completions": samples.texts, "rows": [samples.row] * len(samples.completions)}


def _as_verl(samples: Samples) -> dict[str, Any]:
    completion, turns = samples.completions[0], 2
    extra = _extra_info(samples.row, completion)
    if completion.of_agent:  # verl counts the prompt, each reply, and what answers each but the last
        turns = 2 * sum(message["role"] == "assistant" for message in completion.messages or ())
    extra.update(num_turns=turns, rollout_reward_scores={})
    return {
        "data_source": samples.source,
        "solution_str": completion.text,
        "ground_truth": samples.row.get("answer"),
        "extra_info": extra,
    }


def _as_verl_batch(samples: Samples) -> dict[str, Any]:
    count = len(samples.completions)
    return {
        "data_sources": [samples.source] * count,
        "solution_strs": samples.texts,
        "ground_truths": [samples.row.get("answer")] * count,
        "extra_infos": [_extra_info(samples.row, completion) for completion in samples.completions],
    }


def _extra_info(row: Mapping[str, Any], completion: Completion) -> Any:
    """The row's, with what verl's tools left in this episode."""
    extra = values.structured(row.get("extra_info")) or {}
    return {**extra, **completion.state} if completion.state else extra
