"""Divide a step's samples into updates, ranks and micro-batches, in one plan for all ranks."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import chain

import msgspec
from msgspec.structs import replace

from shardwise.rl.algorithms.settings import AlgorithmSettings
from shardwise.rl.algorithms.weighting import token_weights
from shardwise.rl.records.packing import Line, shared_lengths
from shardwise.rl.records.rollout import Sample

MicroBatch = list[Sample]
_MOST_SHARING = 16  # attention still gathers a shared token's keys for each of its samples


class Update(msgspec.Struct, frozen=True):
    """One rank's part of one optimizer update. All ranks have equally many micro-batches; some may be empty."""

    micro_batches: list[MicroBatch]
    tokens: int  # that count for the loss, on all ranks together
    has_gradient: bool
    images: dict[str, bytes]
    has_images: bool = False  # in any of its samples, on any rank, also those that are not run


def plan_updates(
    groups: Sequence[Sequence[Sample]],
    images: Mapping[str, bytes],
    algorithm: AlgorithmSettings,
    ranks: int,
    most_tokens: int,
    *,
    packed: bool,
) -> list[list[Update]]:
    """Each rank's updates. A sample that can have no gradient counts in the mean, but is not run."""
    by_rank: list[list[Update]] = [[] for _ in range(ranks)]
    for index in range(min(algorithm.mini_batches, len(groups))):
        samples = list(chain.from_iterable(groups[index :: algorithm.mini_batches]))
        lengths = [sum(sample.rollout.loss_mask) for sample in samples]
        weights = token_weights(algorithm.chosen_aggregation, lengths, samples[0].rollout.sampling.max_new_tokens)
        samples = [replace(sample, weight=weight) for sample, weight in zip(samples, weights, strict=True)]
        needed = [sample for sample in samples if sample.advantage or algorithm.needs_flat_samples]
        # One group is always read, which keeps the log-probability check alive.
        shares = cut_micro_batches(needed or samples[: len(groups[index])], ranks, most_tokens, packed=packed)
        has_images = any(sample.rollout.images for sample in samples)
        for updates, micro_batches in zip(by_rank, shares, strict=True):
            used = {key: images[key] for batch in micro_batches for sample in batch for key in sample.rollout.images}
            updates.append(Update(micro_batches, sum(lengths), bool(needed), used, has_images))
    return by_rank


def cut_micro_batches(
    samples: Sequence[Sample], ranks: int, most_tokens: int, *, packed: bool
) -> list[list[MicroBatch]]:
    """As few as fit, and even, since the ranks wait for each other after each. A longer sample is alone."""
    ordered = sorted(samples, key=lambda sample: Line.of(sample.rollout) if packed else -len(sample.rollout))
    lines = [Line.of(sample.rollout) for sample in ordered]
    shared = shared_lengths(lines) if packed else []

    def cut(limit: int) -> list[list[int]]:
        """Each micro-batch as its tokens, its start and its stop."""
        batches: list[list[int]] = []
        gathered = 0
        for at, line in enumerate(lines):
            length = len(line.tokens)
            if batches:
                added = length - shared[at] if packed else len(lines[batches[-1][1]].tokens)
                if batches[-1][0] + added <= limit and (gathered := gathered + length) <= _MOST_SHARING * most_tokens:
                    batches[-1] = [batches[-1][0] + added, batches[-1][1], at + 1]
                    continue
            batches.append([gathered := length, at, at + 1])
        return batches

    rounds = -(-len(cut(most_tokens)) // ranks)
    limit = bisect_left(range(most_tokens), True, key=lambda limit: len(cut(limit)) <= rounds * ranks)
    batches = [ordered[start:stop] for _, start, stop in sorted(cut(limit), reverse=True)]
    batches += [[] for _ in range(rounds * ranks - len(batches))]
    return [batches[rank::ranks] for rank in range(ranks)]
