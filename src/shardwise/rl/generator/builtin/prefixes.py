"""The keys and values of episodes' earlier turns, kept so that a later turn reads only what is new."""

from bisect import bisect_left, insort
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from shardwise.rl.records.arrays import Ids
from shardwise.rl.records.packing import Line, Row, Stretch, pack


class _Key(NamedTuple):
    """In sorted order, the one that shares the most tokens with another is its neighbour."""

    regime: int
    images: tuple[str, ...]
    tokens: bytes


class _KeptPrefix(NamedTuple):
    layers: list[Tensor]  # as `Slots.read` gives them
    nbytes: int
    images_end: int  # its images' tokens all come before this one


class Known(NamedTuple):
    """The start of a line whose keys and values are there already."""

    layers: list[Tensor]  # of at least `length` tokens
    length: int
    images: int  # how many of the line's images lie in it


NOTHING_KNOWN = Known([], 0, 0)


class Prefixes:
    """Holds at most `limit` bytes, and drops first what was used longest ago. Any line may reuse any other's start."""

    def __init__(self) -> None:
        self.limit = self.nbytes = 0
        self._sorted: list[_Key] = []
        self._kept: OrderedDict[_Key, _KeptPrefix] = OrderedDict()

    def find(self, regime: int, images: tuple[str, ...], tokens: Ids) -> Known:
        """The longest start of these tokens that is kept, short of the last one, whose logits are needed."""
        for count in range(len(images), -1, -1):
            wanted = _Key(regime, images[:count], tokens[:-1].tobytes())
            at = bisect_left(self._sorted, wanted)
            neighbours = [key for key in self._sorted[max(at - 1, 0) : at + 1] if key[:2] == wanted[:2]]
            for length, key in sorted(((_common_length(key, wanted), key) for key in neighbours), reverse=True):
                if length and length >= self._kept[key].images_end:
                    self._kept.move_to_end(key)
                    return Known(self._kept[key].layers, length, count)
        return NOTHING_KNOWN

    def add(
        self, regime: int, images: tuple[str, ...], tokens: Ids, images_end: int, read: Callable[[], list[Tensor]]
    ) -> None:
        """`read` copies their keys and values. They take the place of the earlier turn that they start with."""
        key = _Key(regime, images, tokens.tobytes())
        at = bisect_left(self._sorted, key)
        if at < len(self._sorted) and _starts_with(self._sorted[at], key):
            self._kept.move_to_end(self._sorted[at])
            return
        if at and _starts_with(key, self._sorted[at - 1]):
            self._drop(self._sorted[at - 1])
        layers = read()
        insort(self._sorted, key)
        self._kept[key] = _KeptPrefix(layers, sum(each.nbytes for each in layers), images_end)
        self.nbytes += self._kept[key].nbytes
        self.shrink_to(self.limit)

    def shrink_to(self, nbytes: int) -> None:
        while self.nbytes > nbytes:
            self._drop(next(iter(self._kept)))

    def _drop(self, key: _Key) -> None:
        del self._sorted[bisect_left(self._sorted, key)]
        self.nbytes -= self._kept.pop(key).nbytes


def pack_after(lines: Sequence[Line], known: Sequence[Known]) -> tuple[Row, list[Known]]:
    """Pack what is not known of each line.

    Returns:
        The row, and the distinct known starts. The row's paths count their tokens first, in that order, then its own.
    """
    members: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for index, each in enumerate(known):
        members[id(each.layers), each.length].append(index)
    starts = [known[indices[0]] for indices in members.values()]
    known_at, own_at = 0, sum(start.length for start in starts)
    tokens, runs, paths = [], [], {}
    for start, indices in zip(starts, members.values(), strict=True):
        part = pack([_rest_of(lines[index], start) for index in indices])
        before = np.arange(known_at, known_at + start.length)
        for index, path in zip(indices, part.paths, strict=True):
            paths[index] = np.concatenate([before, path + own_at])
        tokens.append(part.tokens)
        runs += [Stretch(indices[run.line], run.shared + start.length) for run in part.runs]
        known_at, own_at = known_at + start.length, own_at + len(part.tokens)
    placed = [_with_places(line, each) for line, each in zip(lines, known, strict=True)]
    row = Row(placed, np.concatenate(tokens), [paths[index] for index in range(len(lines))], runs)
    return row, [start for start in starts if start.length]


def _rest_of(line: Line, known: Known) -> Line:
    tokens = line.tokens[known.length :]
    return Line(line.images[known.images :], tokens, len(tokens), line.regime)


def _with_places(line: Line, known: Known) -> Line:
    """So that the row can tell which of the line's images it has to read."""
    before, after = (0, known.length), (known.length, len(line.tokens))
    return line._replace(places=(before,) * known.images + (after,) * (len(line.images) - known.images))


def _starts_with(key: _Key, start: _Key) -> bool:
    return key[:2] == start[:2] and key.tokens.startswith(start.tokens)


def _common_length(one: _Key, other: _Key) -> int:
    first, second = np.frombuffer(one.tokens, np.int32), np.frombuffer(other.tokens, np.int32)
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
