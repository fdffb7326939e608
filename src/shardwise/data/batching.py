"""Divide a step's samples into updates, ranks and micro-batches, in one plan for all ranks."""

import heapq
from collections.abc import Sequence
from itertools import chain

import msgspec

from shardwise.data.rollout import Sample

MicroBatch = list[Sample]


class Update(msgspec.Struct, frozen=True):
    """One rank's part of one optimizer update. All ranks have equally many micro-batches; some may be empty."""

    micro_batches: list[MicroBatch]
    tokens: int  # that count for the loss, on all ranks together


def plan_updates(
    groups: Sequence[Sequence[Sample]], mini_batches: int, ranks: int, most_tokens: int, *, skip_flat: bool
) -> list[list[Update]]:
    """Each rank's updates. With `skip_flat`, samples with no advantage count in the mean but are not run."""
    by_rank: list[list[Update]] = [[] for _ in range(ranks)]
    for index in range(mini_batches):
        samples = list(chain.from_iterable(chosen := groups[index::mini_batches]))
        tokens = sum(sum(sample.rollout.loss_mask) for sample in samples)
        # Something always runs, which keeps the log-probability check alive.
        needed = [sample for sample in samples if sample.advantage or not skip_flat] or list(chosen[0])
        for updates, micro_batches in zip(by_rank, cut_micro_batches(needed, ranks, most_tokens), strict=True):
            updates.append(Update(micro_batches, tokens))
    return by_rank


def cut_micro_batches(samples: Sequence[Sample], ranks: int, most_tokens: int) -> list[list[MicroBatch]]:
    """Longest first, each to the rank with the fewest tokens; then cut so that rows times length fit."""
    by_rank: list[list[MicroBatch]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for sample in sorted(samples, key=lambda sample: -len(sample.rollout)):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + len(sample.rollout), rank))
        batches = by_rank[rank]
        if not batches or (len(batches[-1]) + 1) * len(batches[-1][0].rollout) > most_tokens:
            batches.append([])
        batches[-1].append(sample)
    count = max(map(len, by_rank))
    return [batches + [[] for _ in range(count - len(batches))] for batches in by_rank]
