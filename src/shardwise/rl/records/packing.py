"""Lay sequences in one row with no padding, and with what they start with in common only once.

Sorted, each sequence shares the most with the one before it. So it adds one run of tokens to the
row, and that covers a group's prompt, a system message, and the branches of an episode.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.rl.records.arrays import Ids

Indices = NDArray[np.int64]
Routes = NDArray[np.uint64]  # for each token, a digest of the experts that must read it

_SORTED_IN_PARTS = 8
_LEAST_SORTED_AT_ONCE = 256  # tokens


class Line(NamedTuple):
    """A sequence to pack."""

    images: tuple[str, ...]  # by key
    tokens: Ids
    prompt_length: int = 0  # without `places`, each image is taken to fill this many tokens from the start
    regime: int = 0  # of its rotary frequencies; lines in different ones share nothing
    places: tuple[tuple[int, int], ...] = ()  # where each image's tokens start and stop
    routes: Routes | None = None  # lines share only tokens that are routed alike

    def placed_images(self) -> list[tuple[str, int, int]]:
        """Each image's key, start and stop."""
        places = self.places or [(0, self.prompt_length)] * len(self.images)
        return [(key, start, stop) for key, (start, stop) in zip(self.images, places, strict=True)]


class Stretch(NamedTuple):
    """The tokens that one line adds to the row."""

    line: int
    shared: int  # how many come before them


class Row(NamedTuple):
    lines: Sequence[Line]
    tokens: Indices
    paths: list[Indices]  # for each line, where in the row each of its tokens is
    runs: list[Stretch]  # in the order of the row

    @property
    def images(self) -> list[str]:
        """The keys of the images whose tokens are in the row, in its order."""
        return [
            key for run in self.runs for key, start, _ in self.lines[run.line].placed_images() if start >= run.shared
        ]

    def regimes(self) -> Indices:
        """That of each token."""
        own_lengths = [len(self.paths[run.line]) - run.shared for run in self.runs]
        return np.repeat([self.lines[run.line].regime for run in self.runs], own_lengths)


def pack(lines: Sequence[Line]) -> Row:
    order = packing_order(lines.__getitem__, [len(line.tokens) for line in lines])
    pieces, paths, runs = [], {}, []
    path, filled = np.arange(0), 0
    for index, shared in zip(order, shared_lengths(lines[index] for index in order), strict=True):
        own = np.asarray(lines[index].tokens[shared:], np.int64)
        path = paths[index] = np.concatenate([path[:shared], np.arange(filled, filled + len(own))])
        pieces.append(own)
        filled += len(own)
        if len(own):
            runs.append(Stretch(index, shared))
    return Row(lines, np.concatenate(pieces), [paths[index] for index in range(len(lines))], runs)


def packing_order(line_at: Callable[[int], Line], lengths: Sequence[int]) -> list[int]:
    """The indices of lines, sorted by regime and then by tokens. Equal lines keep their order.

    It compares a part of the tokens at a time, so it never holds a copy of them all.
    """
    width = max(_LEAST_SORTED_AT_ONCE, max(lengths, default=0) // _SORTED_IN_PARTS)

    def sort_from(start: int, indices: Sequence[int]) -> list[int]:
        if len(indices) == 1 or all(lengths[index] <= start for index in indices):
            return list(indices)
        alike = defaultdict(list)
        for index in indices:
            line = line_at(index)
            alike[line.regime, _sorting_bytes(line, start, start + width)].append(index)
        ties = [alike.pop(key) for key in sorted(alike)]
        return [index for tied in ties for index in sort_from(start + width, tied)]

    return sort_from(0, range(len(lengths)))


def shared_lengths(ordered: Iterable[Line]) -> list[int]:
    """How many tokens each of one or more lines takes from the one before it."""
    return [0, *(_shared(before, line) for before, line in pairwise(ordered))]


def _sorting_bytes(line: Line, start: int, stop: int) -> bytes:
    """Some of a line's tokens, as bytes to sort lines by. An image's first token stands for its content."""
    tokens = np.array(line.tokens[start:stop], ">u4")
    if line.routes is not None:
        tokens ^= line.routes[start:stop].astype(np.uint32)
    for key, first, _ in line.placed_images():
        if start <= first < stop:
            tokens[first - start] = zlib.crc32(key.encode(), int(tokens[first - start]))
    return tokens.tobytes()


def _shared(before: Line, line: Line) -> int:
    if before.regime != line.regime or (before.routes is None) != (line.routes is None):
        return 0
    length = min(len(before.tokens), len(line.tokens))
    differs = np.not_equal(before.tokens[:length], line.tokens[:length])
    if before.routes is not None and line.routes is not None:
        differs |= before.routes[:length] != line.routes[:length]
    if differs.any():
        length = int(differs.argmax())
    for pair in zip_longest(before.placed_images(), line.placed_images()):
        for _, start, stop in filter(None, pair):
            if pair[0] != pair[1] or stop > length:  # an image is shared whole, or not at all
                length = min(length, start)
    return length
