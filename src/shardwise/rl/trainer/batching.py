"""Divide datums among ranks and micro-batches, in one plan for all ranks."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardwise.rl.records.arrays import Reals
from shardwise.rl.records.packing import packing_order, shared_lengths
from shardwise.rl.trainer.messages import Entry, MicroBatch

_MOST_SHARING = 16  # a shared token still travels, and has its keys gathered, for each of its datums


@dataclass(order=True, slots=True)
class _Cut:
    """Consecutive entries that form a micro-batch."""

    tokens: int
    start: int
    stop: int


class Plan:
    """Which datums run together, and where. A datum with no weight is not run.

    The ranks wait for each other after each micro-batch, so they work in rounds, in which each has one.
    """

    def __init__(self, entries: Sequence[Entry], ranks: int, most_tokens: int, *, packed: bool) -> None:
        self.entries = entries
        self._has_images = any(entry.datum.images for entry in entries)
        weighted = [index for index, entry in enumerate(entries) if entry.read]
        batches = _cut_micro_batches([entries[index] for index in weighted], ranks, most_tokens, packed=packed)
        self._members = [[weighted[at] for at in batch] for batch in batches]
        self._ranks = ranks
        self.rounds = max(1, -(-len(batches) // ranks))

    def members(self, round_: int, rank: int) -> list[int]:
        """The indices of the datums in a micro-batch."""
        at = round_ * self._ranks + rank
        return self._members[at] if at < len(self._members) else []

    def micro_batch(self, round_: int, rank: int, columns: Sequence[str]) -> MicroBatch:
        """Its datums have only these columns. Picking out the trained tokens is left to the ranks, which are many."""
        entries = [self.entries[index] for index in self.members(round_, rank)]
        return MicroBatch(
            entries=[entry._replace(datum=entry.datum.only(columns)) for entry in entries],
            columns=list(columns),
            images={key: file for each in entries for key, file in zip(each.images, each.datum.images, strict=False)},
            last=round_ == self.rounds - 1,
            pass_has_images=self._has_images,
        )

    def zeros(self) -> list[Reals]:
        """An array for each datum, for `spread` to fill."""
        return [np.zeros(entry.length, np.float32) for entry in self.entries]

    def spread(self, round_: int, rank: int, values: Reals, into: list[Reals]) -> None:
        """Put the values of a micro-batch's trained tokens in their places."""
        for index in self.members(round_, rank):
            trained = self.entries[index].trained()
            into[index][trained], values = values[: len(trained)], values[len(trained) :]


def _cut_micro_batches(entries: Sequence[Entry], ranks: int, most_tokens: int, *, packed: bool) -> list[list[int]]:
    """The indices in each micro-batch, the largest first: in as few rounds as fit, and even. A longer one is alone."""
    if not entries:
        return []
    if packed:
        order = packing_order(lambda index: entries[index].line(), [entry.read for entry in entries])
        shared = shared_lengths(entries[index].line() for index in order)
    else:
        order = sorted(range(len(entries)), key=lambda index: -entries[index].read)
    lengths = [entries[index].read for index in order]
    whole = [entries[index].length - 1 for index in order]

    def cut(limit: int) -> list[_Cut]:
        current, gathered = _Cut(lengths[0], 0, 1), whole[0]
        cuts = [current]
        for at in range(1, len(lengths)):
            added = lengths[at] - shared[at] if packed else lengths[current.start]
            gathered += whole[at]
            if current.tokens + added <= limit and gathered <= _MOST_SHARING * most_tokens:
                current.tokens += added
                current.stop = at + 1
            else:
                current, gathered = _Cut(lengths[at], at, at + 1), whole[at]
                cuts.append(current)
        return cuts

    rounds = -(-len(cut(most_tokens)) // ranks)
    limit = bisect_left(range(most_tokens), True, key=lambda limit: len(cut(limit)) <= rounds * ranks)
    return [order[each.start : each.stop] for each in sorted(cut(limit), reverse=True)]
