"""The endless stream of a run's training rows: mixed from its sources by weight, without those that are retired."""

import logging
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from shardwise.errors import RunError
from shardwise.rl.data.examples import Example
from shardwise.rl.data.order import Epochs

log = logging.getLogger(__name__)


class RetiredError(RunError):
    """Every prompt is retired, so no further step can be taken."""


class Supply(NamedTuple):
    """The training rows of one source."""

    examples: Sequence[Example]  # in the order of their numbers
    weight: float
    fingerprint: str  # of their files
    epochs: Epochs


class SourceState(msgspec.Struct):
    fingerprint: str
    drawn: int = 0  # places in its epochs that have been passed
    credit: float = 0.0  # rows by which it is behind its share
    streaks: dict[int, int] = {}  # by a row's number, how many of its last groups were solved


class StreamState(msgspec.Struct, frozen=True):
    """All that a stream needs to go on. A checkpoint keeps it."""

    sources: dict[str, SourceState] = {}
    waiting: list[tuple[str, int]] = []  # the source and number of the rows that were drawn, but not yet used


class _Deck:
    """One source's rows, and how far the stream has come in them."""

    def __init__(self, supply: Supply, state: SourceState, retire_after: int | None) -> None:
        self.supply, self.state, self._retire_after = supply, state, retire_after
        self._examples = supply.examples[: supply.epochs.reachable]
        self.retired = sum(self._is_retired(number) for number in state.streaks if self.find(number))

    @property
    def is_spent(self) -> bool:
        return self.retired == len(self._examples)

    def find(self, number: int) -> Example | None:
        """None if the row is not among this start's, as when `data.overlong` now drops it."""
        at = bisect_left(self._examples, number, key=lambda example: example.number)
        return self._examples[at] if at < len(self._examples) and self._examples[at].number == number else None

    def draw(self) -> Example:
        while True:
            example = self._examples[self.supply.epochs.index_at(self.state.drawn)]
            self.state.drawn += 1
            if not self._is_retired(example.number):
                return example

    def note(self, number: int, *, solved: bool) -> None:
        if self._is_retired(number):  # it was under way by then
            return
        streak = self.state.streaks.pop(number, 0)
        if solved:
            self.state.streaks[number] = streak + 1
            self.retired += self._is_retired(number)

    def _is_retired(self, number: int) -> bool:
        return self._retire_after is not None and self.state.streaks.get(number, 0) >= self._retire_after


class RowStream:
    """Each row comes from the source that is furthest behind its share, so even one step is mixed as the weights say.

    A source whose files are not those of `state` starts afresh. The others go on where they were.
    """

    def __init__(self, supplies: dict[str, Supply], state: StreamState, retire_after: int | None) -> None:
        self._retire_after = retire_after
        self._decks: dict[str, _Deck] = {}
        unchanged = set()
        for name, supply in sorted(supplies.items()):
            before = state.sources.get(name)
            if before and before.fingerprint == supply.fingerprint:
                unchanged.add(name)
            else:
                before = SourceState(supply.fingerprint)
            self._decks[name] = _Deck(supply, _copy_of(before), retire_after)
        found = (self._decks[name].find(number) for name, number in state.waiting if name in unchanged)
        self._waiting = deque(filter(None, found))

    @property
    def retired(self) -> dict[str, int]:
        """How many rows, by source."""
        return {name: deck.retired for name, deck in self._decks.items()}

    def state(self, unused: Iterable[Example] = ()) -> StreamState:
        """A copy, from which a stream gives the `unused` rows again, and then what this one would."""
        sources = {name: _copy_of(deck.state) for name, deck in self._decks.items()}
        return StreamState(sources, [(each.source_key, each.number) for each in (*unused, *self._waiting)])

    def check_has(self, count: int) -> None:
        """Raise if it cannot give so many rows."""
        if count > len(self._waiting) and all(deck.is_spent for deck in self._decks.values()):
            raise RetiredError(
                f"all {sum(self.retired.values())} prompts are retired, so there is nothing left to train on. To go "
                f"on, raise data.retire_after from {self._retire_after}, or give other data and set data.accept_changes"
            )

    def take(self, count: int) -> list[Example]:
        self.check_has(count)
        return [self._waiting.popleft() if self._waiting else self._draw() for _ in range(count)]

    def note(self, example: Example, *, solved: bool) -> None:
        """Tell how a row's group did, which may retire it."""
        deck = self._decks[example.source_key]
        if self._retire_after is None or deck.is_spent:
            return
        deck.note(example.number, solved=solved)
        if deck.is_spent and example.source_key:
            log.warning("every prompt of the source %s is retired", example.source_key)

    def _draw(self) -> Example:
        decks = [deck for deck in self._decks.values() if not deck.is_spent]
        total = sum(deck.supply.weight for deck in decks)
        for deck in decks:
            deck.state.credit += deck.supply.weight / total
        chosen = max(decks, key=lambda deck: deck.state.credit)
        chosen.state.credit -= 1
        return chosen.draw()


def _copy_of(state: SourceState) -> SourceState:
    return replace(state, streaks=dict(state.streaks))
