"""Who would send how much to whom in one sync, by the real planner."""

from collections import Counter, defaultdict
from functools import cache, partial
from typing import NamedTuple

from shardwise.run.footprint.layouts import Layouts
from shardwise.weights.layout import Directory, Holding, plan


class Traffic(NamedTuple):
    links: list[Counter[int]]  # for each generator rank, bytes by trainer rank
    held: list[int]  # bytes of the synced weights, on each rank of a replica
    model_bytes: int
    ranks: int

    @property
    def received(self) -> list[int]:
        return [links.total() for links in self.links]

    @property
    def sent(self) -> list[int]:
        totals: Counter[int] = Counter()
        for links in self.links:
            totals.update(links)
        return [totals[rank] for rank in range(self.ranks)]


def forecast_traffic(layouts: Layouts, ranks: int, replicas: int) -> Traffic:
    directory, whole = Directory.of(layouts.trainer()), layouts.whole()
    copies_of = [max(Counter(spread.kinds).values()) for spread in directory.spreads]
    links = [Counter[int]() for _ in range(replicas * layouts.readers)]
    held = []
    for rank in range(layouts.readers):
        pieces, by_copies = layouts.generator(rank, whole), defaultdict(list)
        held.append(sum(piece.nbytes for piece in pieces))
        for piece in pieces:
            by_copies[copies_of[directory.tensors[piece.name][0]]].append(piece)
        # Boxes with equally many copies are planned apart from all others, and alike by readers that break ties alike.
        for copies, alike in by_copies.items():
            planned = cache(partial(bytes_by_holder, directory, alike))
            for number in range(rank, len(links), layouts.readers):
                links[number].update(planned(number % copies))
    return Traffic(links, held, sum(piece.nbytes for piece in whole), ranks)


def bytes_by_holder(directory: Directory, pieces: Holding, reader: int) -> Counter[int]:
    totals: Counter[int] = Counter()
    for copy in plan(directory, pieces, reader):
        totals[copy.holder] += copy.nbytes
    return totals
