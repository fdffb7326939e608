"""The metrics and the lines of `samples/` that come from scored groups."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from math import comb
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from shardwise.rl.records.arrays import Reals
from shardwise.rl.records.per_token import by_span
from shardwise.rl.records.trajectory import Span, Trajectory
from shardwise.run.groups import Group
from shardwise.run.inputs import Inputs

_ENDINGS = ("eos", "stop", "length", "turns")
_FOR_EACH_SOURCE = ("reward/", "length/", "turns/", "tools/")


def sample_figures(groups: list[Group]) -> dict[str, float]:
    """Rewards, lengths and turns, as means over the episodes."""
    rewards = [reward for group in groups for reward in group.rewards]
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    lengths = [trajectory.length for trajectory in trajectories]
    figures = {
        "reward/mean": fmean(rewards),
        "reward/std": pstdev(rewards),
        **_means_of_parts(groups),
        "length/mean": fmean(lengths),
        "length/truncated": fmean(each.stop_reason == "length" for each in trajectories),
        "tokens/generated": sum(lengths),
        "turns/mean": fmean(each.turns for each in trajectories),
        "forks/mean": fmean(max(0, len(each.leaves) - 1) for each in trajectories),
        "tools/calls": fmean(each.tool_calls for each in trajectories),
        "tools/errors": fmean(each.tool_errors for each in trajectories),
    }
    for ending in _ENDINGS:
        figures[f"ended/{ending}"] = fmean(each.stop_reason == ending for each in trajectories)
    return figures


def training_figures(groups: list[Group], inputs: Inputs) -> dict[str, float]:
    """In a mixture, also those of each source that has a group in this step."""
    figures = sample_figures(groups) | {"groups/flat": fmean(not group.varies_in("reward") for group in groups)}
    return figures | (_figures_of_sources(groups) if inputs.is_mixed else {})


def validation_figures(groups: list[Group], inputs: Inputs) -> dict[str, float]:
    figures, by_source = sample_figures(groups), _by_source(groups)
    for source, own in by_source.items():
        passing = inputs.config_of(own[0].example).val.passing
        figures |= {f"{source}/{name}": value for name, value in pass_figures(own, passing).items()}
    is_mixed = len(by_source) > 1 or groups[0].example.source_key
    return figures | (_figures_of_sources(groups) if is_mixed else {})


def pass_figures(groups: list[Group], passing: float) -> dict[str, float]:
    """The mean reward, and pass@k for n and each power of two below it.

    pass@k is the chance that k of a prompt's n samples include one whose reward reaches `passing`.
    """
    n = len(groups[0].trajectories)
    powers_of_two = [2**power for power in range(n.bit_length())]
    figures = {f"mean@{n}": fmean(fmean(group.rewards) for group in groups)}
    failed = [sum(reward < passing for reward in group.rewards) for group in groups]
    for k in sorted({n, *powers_of_two}):
        figures[f"pass@{k}"] = fmean(1 - comb(count, k) / comb(n, k) for count in failed)
    return figures


def retirement_figures(retired: dict[str, int]) -> dict[str, float]:
    """From the number of rows that each source has retired."""
    of_sources = {f"sources/{name}/prompts/retired": count for name, count in retired.items() if name}
    return {"prompts/retired": sum(retired.values()), **of_sources}


def records(
    groups: list[Group],
    advantages: Sequence[Sequence[float | Reals] | None] = (),
    values: Sequence[Sequence[Reals] | None] = (),
) -> Iterator[dict[str, Any]]:
    """A line for each trajectory, made as it is asked for. A group that is not trained on has no advantages.

    Args:
        advantages: for each trajectory a number, or one for each of its sampled tokens.
        values: a critic's, one for each sampled token.
    """
    for index, (group, own_advantages, own_values) in enumerate(zip_longest(groups, advantages, values)):
        for place, (trajectory, score) in enumerate(zip(group.trajectories, group.scores, strict=True)):
            advantage = own_advantages[place] if own_advantages else None
            record = {
                "group": index,
                "source": group.example.label,
                "row": group.example.number,
                "prompt": group.prompt,
                "answer": group.example.answer,
                "completion": trajectory.completion,
                "reward": trajectory.reward,
                "advantage": _mean_of(advantage),
            }
            if score.parts or score.notes:
                record["parts"] = {**score.parts, **score.notes}
            columns = {"advantages": advantage, "values": own_values[place] if own_values else None}
            yield record | _tokens_and_messages(trajectory, columns)


def _by_source(groups: list[Group]) -> dict[str, list[Group]]:
    by_source = defaultdict(list)
    for group in groups:
        by_source[group.example.label].append(group)
    return by_source


def _figures_of_sources(groups: list[Group]) -> dict[str, float]:
    figures: dict[str, float] = {}
    for source, own in _by_source(groups).items():
        figures[f"sources/{source}/groups"] = len(own)
        for name, value in sample_figures(own).items():
            if name.startswith(_FOR_EACH_SOURCE):
                figures[f"sources/{source}/{name}"] = value
    return figures


def _mean_of(advantage: float | Reals | None) -> float | None:
    if isinstance(advantage, np.ndarray):
        return float(advantage.mean()) if advantage.size else None
    return advantage


def _means_of_parts(groups: list[Group]) -> dict[str, float]:
    """Each over the samples that have it."""
    values = defaultdict(list)
    for group in groups:
        for score in group.scores:
            for name, value in score.parts.items():
                values[f"reward/parts/{name}"].append(value)
            for name, value in score.logged.items():
                values[f"reward/logged/{name}"].append(value)
    return {name: fmean(each) for name, each in values.items()}


def _tokens_and_messages(trajectory: Trajectory, columns: dict[str, float | Reals | None]) -> dict[str, Any]:
    """Each sampled span gets its part of the `columns` that are given."""
    spans = [_span_record(span) for span in trajectory.spans]
    for name, column in columns.items():
        if column is None:
            continue
        for index, part in by_span(trajectory, np.full(trajectory.length, column, np.float32)).items():
            spans[index][name] = part
    return {
        "stop_reason": trajectory.stop_reason,
        "version": trajectory.version,
        "tokens": trajectory.tokens,
        "messages": trajectory.messages,
        "spans": spans,
    }


def _span_record(span: Span) -> dict[str, Any]:
    return {
        "parent": span.parent,
        "turn": span.turn,
        "tokens": span.tokens,
        "logprobs": span.logprobs,
        "version": span.version,
    }
