"""Move numbers between a trajectory, which has one for each sampled token, and its datums, which have columns."""

from collections.abc import Sequence

import numpy as np

from shardwise.rl.records.arrays import Reals, as_reals
from shardwise.rl.records.datum import ColumnParts, repeated
from shardwise.rl.records.trajectory import Trajectory


def by_span(trajectory: Trajectory, numbers: Reals) -> dict[int, Reals]:
    """The part of `numbers`, which are in the order of `Trajectory.tokens`, that each sampled span has, by index."""
    parts, start = {}, 0
    for index, span in enumerate(trajectory.spans):
        if span.sampled:
            parts[index] = numbers[start : start + len(span.tokens)]
            start += len(span.tokens)
    return parts


def as_columns(trajectory: Trajectory, numbers: Reals) -> list[ColumnParts]:
    """A column for each datum of `Trajectory.data`, with 0 for the tokens that were not sampled."""
    parts = [repeated(0.0, len(span.tokens)) for span in trajectory.spans]
    for index, part in by_span(trajectory, as_reals(numbers)).items():
        parts[index] = part
    return [ColumnParts(parts[index] for index in trajectory.path(leaf)) for leaf in trajectory.leaves]


def from_columns(trajectory: Trajectory, columns: Sequence[Reals]) -> Reals:
    """The sampled tokens' entries in a column of each datum. A shared span's are taken where it has its weight."""
    parts: dict[int, Reals] = {}
    for leaf, column in zip(trajectory.leaves, columns, strict=True):
        start = 0
        for index in trajectory.path(leaf):
            stop = start + len(trajectory.spans[index].tokens)
            parts.setdefault(index, column[start:stop])
            start = stop
    return np.concatenate([as_reals([]), *(parts[at] for at, span in enumerate(trajectory.spans) if span.sampled)])


def sampled_logprobs(trajectory: Trajectory) -> Reals:
    """Those that the generator gave, in the order of `Trajectory.tokens`."""
    return np.concatenate([as_reals([]), *(span.logprobs for span in trajectory.spans if span.logprobs is not None)])
