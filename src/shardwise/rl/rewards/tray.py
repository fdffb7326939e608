"""Gather what the reward models are to score, so that they run once for many groups."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from shardwise.base import threads
from shardwise.rl.records.arrays import Ids


class Tokenised(NamedTuple):
    """A conversation, as a reward model reads it."""

    tokens: Ids
    types: Ids | None  # of each token, if the tokenizer tells the texts of a pair apart so


Classify = Callable[[dict[Path, list[Tokenised]]], dict[Path, list[float]]]
"""By a reward model's folder: its logit for each conversation. It may block."""


class _OnTray(NamedTuple):
    folder: Path
    sequences: Sequence[Tokenised]
    logits: Future[list[float]]


class Tray:
    """For the groups of one order, on one thread. It is sent off when the last of them has been sampled.

    So a generator that shares its devices makes room once, and the batches' rounding does not depend on the clock.
    """

    def __init__(self, groups: int, classify: Classify, pool: threads.Pool) -> None:
        self._classify, self._pool = classify, pool
        self._open = set(range(groups))
        self._entries: dict[int, list[_OnTray]] = defaultdict(list)

    def put(self, group: int, folder: Path, sequences: Sequence[Tokenised]) -> Future[list[float]]:
        self._entries[group].append(_OnTray(folder, sequences, Future()))
        return self._entries[group][-1].logits

    def done_with(self, group: int) -> None:
        """That group will put nothing more. It may say so again."""
        if group not in self._open:
            return
        self._open.remove(group)
        if self._open:
            return
        entries = [entry for _, own in sorted(self._entries.items()) for entry in own]
        if not all(entry.logits.cancelled() for entry in entries):
            self._pool.submit(self._run, entries)

    def _run(self, entries: list[_OnTray]) -> None:
        wanted: dict[Path, list[Tokenised]] = defaultdict(list)
        for entry in entries:
            wanted[entry.folder] += entry.sequences
        try:
            found = {folder: iter(logits) for folder, logits in self._classify(wanted).items()}
            for entry in entries:
                threads.settle(entry.logits, [next(found[entry.folder]) for _ in entry.sequences])
        except Exception as error:
            for entry in entries:
                threads.settle(entry.logits, error)
