"""Lay sequences in one row with no padding, and with what they start with in common only once.

Sorted, each sequence shares the most with the one before it. So it adds one run of tokens to the
row, and that covers a group's prompt, a system message, and responses that begin alike.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.rl.records.rollout import Rollout

Indices = NDArray[np.int64]


class Line(NamedTuple):
    """A sequence to pack. Within a regime, the order of the fields is the order of sorting."""

    images: tuple[str, ...]
    tokens: tuple[int, ...]
    prompt_length: int
    regime: int = 0  # of its rotary frequencies; lines in different ones share nothing

    @staticmethod
    def of(rollout: Rollout, regime: int = 0) -> "Line":
        """Nothing is predicted from the last token."""
        return Line(rollout.images, (rollout.prompt + rollout.response)[:-1], len(rollout.prompt), regime)


class Stretch(NamedTuple):
    """The tokens that one line adds to the row."""

    line: int
    shared: int  # how many come before them


class Row(NamedTuple):
    lines: Sequence[Line]
    tokens: Indices
    paths: list[Indices]  # for each line, where in the row each of its tokens is
    runs: list[Stretch]  # in the order of the row

    def regimes(self) -> Indices:
        """That of each token."""
        own_lengths = [len(self.paths[run.line]) - run.shared for run in self.runs]
        return np.repeat([self.lines[run.line].regime for run in self.runs], own_lengths)


def shared_lengths(ordered: Sequence[Line]) -> list[int]:
    """How many tokens each line takes from the one before it."""
    return [0, *(_shared(before, line) for before, line in pairwise(ordered))][: len(ordered)]


def pack(lines: Sequence[Line]) -> Row:
    order = sorted(range(len(lines)), key=lambda index: (lines[index].regime, lines[index]))
    tokens: list[int] = []
    paths, runs, path = {}, [], np.arange(0)
    for index, shared in zip(order, shared_lengths([lines[index] for index in order]), strict=True):
        own = lines[index].tokens[shared:]
        path = paths[index] = np.concatenate([path[:shared], np.arange(len(tokens), len(tokens) + len(own))])
        tokens += own
        runs += [Stretch(index, shared)] if own else []
    return Row(lines, np.array(tokens, dtype=np.int64), [paths[index] for index in range(len(lines))], runs)


def _shared(before: Line, line: Line) -> int:
    if before.images != line.images or before.regime != line.regime:
        return 0
    pairs = enumerate(zip(before.tokens, line.tokens, strict=False))
    length = next((at for at, (one, other) in pairs if one != other), min(len(before.tokens), len(line.tokens)))
    return 0 if line.images and length < line.prompt_length else length  # an image's tokens are never divided
