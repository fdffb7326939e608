"""What the layers hold of episodes' earlier turns, kept so that a later turn reads only what is new."""

from bisect import bisect_left, insort
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from shardwise.rl.model.recurrence import DeltaState
from shardwise.rl.records.arrays import Ids
from shardwise.rl.records.packing import Line, Row, Stretch, pack

_BYTES_A_TOKEN = 4


class _Key(NamedTuple):
    """In sorted order, the one that shares the most tokens with another is its neighbour."""

    regime: int
    images: tuple[str, ...]
    tokens: bytes


class Memory(NamedTuple):
    """A copy of what a row held after some tokens."""

    layers: list[Tensor]  # as `Slots.read` gives them
    state: DeltaState | None = None  # of recurrent layers
    experts: Any = None  # as `Start` had them

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (*self.layers, *(self.state or ())))


@dataclass
class _KeptPrefix:
    memory: Memory
    shortest: int  # of its starts that it can stand for: its images come before, and a state or ring cannot be cut
    heirs: int = 1  # samples that began from it, and whose next turn has not come


class Known(NamedTuple):
    """The start of a line that need not be read."""

    memory: Memory  # of at least `length` tokens
    length: int
    images: int  # how many of the line's images lie in it


NOTHING_KNOWN = Known(Memory([]), 0, 0)


class Prefixes:
    """Holds at most `limit` bytes, and drops first what was used longest ago. Any line may reuse any other's start."""

    def __init__(self) -> None:
        self.limit = self.nbytes = 0
        self._sorted: list[_Key] = []
        self._kept: OrderedDict[_Key, _KeptPrefix] = OrderedDict()

    def find(self, regime: int, images: tuple[str, ...], tokens: Ids) -> Known:
        """The longest start of these tokens that is kept, short of the last one, whose logits are needed."""
        for count in range(len(images), -1, -1):
            if found := self._longest_start(_Key(regime, images[:count], tokens[:-1].tobytes())):
                length, key = found
                self._kept.move_to_end(key)
                return Known(self._kept[key].memory, length, count)
        return NOTHING_KNOWN

    def add(self, regime: int, images: tuple[str, ...], tokens: Ids, shortest: int, read: Callable[[], Memory]) -> None:
        """Keep what `read` copies, for starts of at least `shortest` of these tokens.

        It takes the place of the earlier turn that it starts with, unless another sample has yet to go on from that.
        """
        key = _Key(regime, images, tokens.tobytes())
        length, earlier = self._longest_start(key) or (0, None)
        if earlier and length == len(tokens):
            self._kept.move_to_end(earlier)
            if shortest == length:  # with only this start to offer, the copy must outlast every sample's turn
                self._kept[earlier].heirs += 1
            return
        if earlier and key.tokens.startswith(earlier.tokens):
            self._kept[earlier].heirs -= 1
            if not self._kept[earlier].heirs:
                self._drop(earlier)
        memory = read()
        insort(self._sorted, key)
        self._kept[key] = _KeptPrefix(memory, shortest)
        self.nbytes += memory.nbytes
        self.shrink_to(self.limit)

    def shrink_to(self, nbytes: int) -> None:
        while self.nbytes > nbytes:
            self._drop(next(iter(self._kept)))

    def _drop(self, key: _Key) -> None:
        del self._sorted[bisect_left(self._sorted, key)]
        self.nbytes -= self._kept.pop(key).memory.nbytes

    def _longest_start(self, wanted: _Key) -> tuple[int, _Key] | None:
        """How many of these tokens a kept prefix can stand for, and which."""
        usable = []
        while wanted.tokens:
            at = bisect_left(self._sorted, wanted)
            neighbours = [key for key in self._sorted[max(at - 1, 0) : at + 1] if key[:2] == wanted[:2]]
            in_the_way = 0
            for key in neighbours:
                length = _common_length(key, wanted)
                if length >= max(self._kept[key].shortest, 1):
                    usable.append((length, key))
                elif key < wanted:  # it cannot be cut there, but one before it may end within what they share
                    in_the_way = length
            wanted = wanted._replace(tokens=wanted.tokens[: in_the_way * _BYTES_A_TOKEN])
        return max(usable, default=None)


def pack_after(lines: Sequence[Line], known: Sequence[Known]) -> tuple[Row, list[Known]]:
    """Pack what is not known of each line.

    Returns:
        The row, and the distinct known starts. The row's paths count their tokens first, in that order, then its own.
    """
    members: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for index, each in enumerate(known):
        members[id(each.memory), each.length].append(index)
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


def _common_length(one: _Key, other: _Key) -> int:
    first, second = np.frombuffer(one.tokens, np.int32), np.frombuffer(other.tokens, np.int32)
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
