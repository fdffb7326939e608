"""Who would send how much to whom in one sync, by the real planner."""

from collections import Counter
from math import lcm
from typing import NamedTuple

from shardwise.forecast.layouts import Layouts
from shardwise.layout import Directory, Holding, plan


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
    # Two readers of the same boxes plan alike if they break the ties between replicas alike.
    period = lcm(*{count for spread in directory.spreads for count in Counter(spread.kinds).values()})
    links: dict[int, Counter[int]] = {}
    held = []
    for rank in range(layouts.readers):
        pieces, planned = layouts.generator(rank, whole), dict[int, Counter[int]]()
        held.append(sum(piece.nbytes for piece in pieces))
        for number in range(rank, replicas * layouts.readers, layouts.readers):
            if number % period not in planned:
                planned[number % period] = bytes_by_holder(directory, pieces, number)
            links[number] = planned[number % period]
    return Traffic([links[number] for number in sorted(links)], held, sum(piece.nbytes for piece in whole), ranks)


def bytes_by_holder(directory: Directory, pieces: Holding, reader: int) -> Counter[int]:
    totals: Counter[int] = Counter()
    for copy in plan(directory, pieces, reader):
        totals[copy.holder] += copy.nbytes
    return totals
