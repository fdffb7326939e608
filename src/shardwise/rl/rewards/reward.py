"""The reward functions of a run: one, or several whose weighted results add up."""

import inspect
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from shardwise.base import plugins
from shardwise.base.plugins import Function
from shardwise.errors import InputError
from shardwise.rl.data import values
from shardwise.rl.records import results
from shardwise.rl.rewards import verl
from shardwise.rl.rewards.builtin import BUILT_IN
from shardwise.rl.rewards.forms import BuiltInCaller, Caller, Samples
from shardwise.rl.rewards.messages import CallForm, RewardCall, RewardRow, Score
from shardwise.rl.rewards.settings import ScoringSettings
from shardwise.rl.rewards.trl import Logs


class _Loaded(NamedTuple):
    reference: str  # as the config has it
    name: str  # of its part
    function: Function
    is_of_a_list: bool = False  # that the reference names


class Reward:
    """With `has_company`, a judge or a reward model scores the samples too, so these functions need not all of them."""

    def __init__(
        self, references: list[str], settings: ScoringSettings, columns: Collection[str] | None, *, has_company: bool
    ) -> None:
        loaded, keywords = list(_load(references)), settings.kwargs
        self.has_company = has_company
        self.is_list = len(loaded) > 1 or loaded[0].is_of_a_list or bool(settings.weights)
        if self.is_list:
            own = [each.function for each in loaded if each.reference not in BUILT_IN]
            if unused := keywords.keys() - {keyword for function in own for keyword in _named_by(function, keywords)}:
                raise InputError(f"scoring.kwargs: no function in {', '.join(references)} takes {min(unused)}")
        self.callers: dict[str, Caller | BuiltInCaller] = {}
        for reference, name, function, is_of_a_list in loaded:
            name = results.free_name(name, self.callers)
            if reference in BUILT_IN:
                self.callers[name] = BuiltInCaller(function)
            else:
                taken = _named_by(function, keywords) if self.is_list else keywords
                shown = f"{name} in {reference}" if is_of_a_list else reference
                self.callers[name] = Caller(shown, function, taken, columns)
        self.weights = dict(zip(self.callers, _weights(references, loaded, settings.weights), strict=True))
        forms = [caller.form for caller in self.callers.values()]
        self.form = CallForm(
            batched=any(form.batched for form in forms),
            concurrent=any(form.concurrent for form in forms),
            reads=frozenset(field for form in forms for field in form.reads),
        )


class Scoring:
    """The calls for one task. Making it makes them; those in `awaited` must be awaited before there are scores."""

    def __init__(self, reward: Reward, task: RewardCall, row: RewardRow) -> None:
        self._reward, self._logs = reward, Logs()
        self._calls: list[tuple[str, int, Any]] = []  # the function's name, the number of samples, and its result
        for name, caller in reward.callers.items():
            size = len(task.completions) if caller.form.batched else 1
            for start in range(0, len(task.completions), size):
                completions = task.completions[start : start + size]
                columns = {} if isinstance(caller, BuiltInCaller) else values.decode(row.columns)
                samples = Samples(completions, columns, row.source, task.moment, self._logs, row.answer or "")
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
                scores.append(self._summed(dict(zip(by_function, of_sample, strict=True))))
            else:
                scores.append(results.score(of_sample[0]))
        return self._logs.added_to(scores)

    def _summed(self, by_function: dict[str, Any]) -> Score:
        return results.summed(by_function, self._reward.weights, needs_number=not self._reward.has_company)


def _load(references: list[str]) -> Iterator[_Loaded]:
    known: dict[str, Function] = {**BUILT_IN, verl.NAME: verl.by_data_source}
    own = [each for each in references if each not in known]
    found = dict(zip(own, plugins.load_each("reward", own, "function", plugins.are_functions), strict=True))
    for reference in references:
        if reference in known:
            yield _Loaded(reference, reference, known[reference])
        elif callable(found[reference]):
            yield _Loaded(reference, plugins.name_of(found[reference]), found[reference])
        else:
            yield from (_Loaded(reference, plugins.name_of(each), each, True) for each in found[reference])


def _weights(references: list[str], loaded: list[_Loaded], given: list[float]) -> list[float]:
    """One for each function. Those of a list share its weight, unless that list is all there is."""
    if not given:
        return [1.0] * len(loaded)
    if len(given) == len(references):
        return [given[references.index(each.reference)] for each in loaded]
    if len(given) != len(loaded):
        raise InputError(f"scoring.weights has {len(given)} numbers, for the {len(loaded)} in {references[0]}")
    return given


def _named_by(function: Function, keywords: dict[str, Any]) -> dict[str, Any]:
    """Those of the keywords that one function of a list takes."""
    parameters = inspect.signature(function).parameters
    if any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
        return keywords
    return {name: value for name, value in keywords.items() if name in parameters}
