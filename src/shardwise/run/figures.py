"""The metrics and the lines of `samples/` that come from scored groups."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from math import comb
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from shardwise.rl.records.trajectory import Span, Trajectory
from shardwise.run.groups import Group

_ENDINGS = ("eos", "stop", "length", "turns")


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


def validation_figures(groups: list[Group], passing: float) -> dict[str, float]:
    return sample_figures(groups) | figures_by_source(groups, passing)


def figures_by_source(groups: list[Group], passing: float) -> dict[str, float]:
    """Each source's mean reward, and its pass@k for n and each power of two below it.

    pass@k is the chance that k of a prompt's n samples include one whose reward reaches `passing`.
    """
    by_source = defaultdict(list)
    for group in groups:
        by_source[group.example.source].append(group.rewards)
    n = len(groups[0].trajectories)
    powers_of_two = [2**power for power in range(n.bit_length())]
    figures = {}
    for source, rewards in by_source.items():
        figures[f"{source}/mean@{n}"] = fmean(map(fmean, rewards))
        failed = [sum(reward < passing for reward in each) for each in rewards]
        for k in sorted({n, *powers_of_two}):
            figures[f"{source}/pass@{k}"] = fmean(1 - comb(count, k) / comb(n, k) for count in failed)
    return figures


def records(groups: list[Group], advantages: Sequence[Sequence[float] | None] = ()) -> Iterator[dict[str, Any]]:
    """A line for each trajectory, made as it is asked for. A group that is not trained on has no advantages."""
    for index, (group, of_group) in enumerate(zip_longest(groups, advantages)):
        for place, (trajectory, score) in enumerate(zip(group.trajectories, group.scores, strict=True)):
            record = {
                "group": index,
                "prompt": group.prompt,
                "answer": group.example.answer,
                "completion": trajectory.completion,
                "reward": trajectory.reward,
            }
            if score.parts or score.notes:
                record["parts"] = {**score.parts, **score.notes}
            yield record | _tokens_and_messages(trajectory, of_group[place] if of_group else None)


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


def _tokens_and_messages(trajectory: Trajectory, advantage: float | None) -> dict[str, Any]:
    return {
        "stop_reason": trajectory.stop_reason,
        "version": trajectory.version,
        "tokens": trajectory.tokens,
        "messages": trajectory.messages,
        "spans": [_span_record(span, advantage) for span in trajectory.spans],
    }


def _span_record(span: Span, advantage: float | None) -> dict[str, Any]:
    record = {
        "parent": span.parent,
        "turn": span.turn,
        "tokens": span.tokens,
        "logprobs": span.logprobs,
        "version": span.version,
    }
    if span.sampled and advantage is not None:
        record["advantages"] = np.full(len(span.tokens), advantage, np.float32)
    return record
