"""Who would send how much to whom in one sync, by the real planner."""

from collections import Counter, defaultdict
from functools import cache, partial
from typing import NamedTuple

from shardwise.run.footprint.layouts import Layouts
from shardwise.run.footprint.outline import ModelTensor
from shardwise.weights.layout import Box, Directory, Holding, plan

MOST_LAYERS_PLANNED = 8  # of a deeper model, one layer is planned for all that are like it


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
        totals = [0] * self.ranks
        for links in self.links:
            for rank, nbytes in links.items():
                totals[rank] += nbytes
        return totals


def forecast_traffic(layouts: Layouts) -> Traffic:
    config, readers = layouts.config, layouts.generator.readers
    links = [Counter[int]() for _ in range(config.generator.replicas * readers)]
    held, model_bytes = [0] * readers, 0
    synced = [entry for entry in layouts.policy.entries if entry.is_synced]
    is_deep = layouts.policy.layers > MOST_LAYERS_PLANNED
    for times, entries in (_by_repetitions(layouts, synced) if is_deep else {1: synced}).items():
        directory = directory_of(layouts, entries)
        model_bytes += times * sum(entry.whole.nbytes for entry in entries)
        for rank in range(readers):
            pieces, numbers = layouts.generator.pulled(rank, entries), range(rank, len(links), readers)
            held[rank] += times * sum(piece.nbytes for piece in pieces)
            if is_deep:
                planned = [_from_all_copies_alike(directory, pieces, times)] * len(numbers)
            else:
                planned = _as_planned(directory, pieces, numbers)
            for number, totals in zip(numbers, planned, strict=True):
                links[number].update(totals)
    return Traffic(links, held, model_bytes, config.trainer.ranks)


def directory_of(layouts: Layouts, entries: list[ModelTensor]) -> Directory:
    """What the trainer's ranks would publish of these tensors."""
    direct, ranks = layouts.config.sync.mode == "direct", range(layouts.config.trainer.ranks)
    return Directory.of(layouts.trainer.published(rank, entries, direct=direct) for rank in ranks)


def _by_repetitions(layouts: Layouts, synced: list[ModelTensor]) -> dict[int, list[ModelTensor]]:
    """One tensor of each kind, by how many it stands for."""
    alike: dict[object, list[ModelTensor]] = defaultdict(list)
    for entry in synced:
        kind: object = entry.key
        if entry.layer is not None:
            in_its_layer = entry.key.partition(f".{entry.layer}.")[2] or entry.key
            kind = in_its_layer, entry.whole.shape, entry.whole.dtype, layouts.trainer.stage_of(entry.layer)
        alike[kind].append(entry)
    found = defaultdict(list)
    for entries in alike.values():
        found[len(entries)].append(entries[0])
    return found


def _as_planned(directory: Directory, pieces: Holding, readers: range) -> list[Counter[int]]:
    """Boxes with equally many copies are planned apart from all others, and alike by readers that break ties alike."""
    copies_of = [max(Counter(spread.kinds).values()) for spread in directory.spreads]
    by_copies = defaultdict(list)
    for piece in pieces:
        by_copies[copies_of[directory.tensors[piece.name][0]]].append(piece)
    totals = [Counter[int]() for _ in readers]
    for copies, alike in by_copies.items():
        planned = cache(partial(_bytes_by_holder, directory, alike))
        for reader, total in zip(readers, totals, strict=True):
            total.update(planned(reader % copies))
    return totals


def _bytes_by_holder(directory: Directory, pieces: Holding, reader: int) -> Counter[int]:
    totals: Counter[int] = Counter()
    for copy in plan(directory, pieces, reader):
        totals[copy.holder] += copy.nbytes
    return totals


def _from_all_copies_alike(directory: Directory, pieces: Holding, times: int) -> Counter[int]:
    """Over many layers the planner takes a box from each of its holders in turn."""

    @cache
    def holders_in(spread: int) -> dict[Box, tuple[int, ...]]:
        found: dict[Box, tuple[int, ...]] = defaultdict(tuple)
        for holder, kind in zip(*directory.spreads[spread], strict=True):
            found[directory.kinds[kind].box] += (holder,)
        return found

    by_holders: Counter[tuple[int, ...]] = Counter()
    for copy in plan(directory, pieces):
        by_holders[holders_in(directory.tensors[pieces[copy.target].name][0])[copy.held.box]] += copy.nbytes
    totals: Counter[int] = Counter()
    for holders, nbytes in by_holders.items():
        each, spare = divmod(times * nbytes, len(holders))
        for place, holder in enumerate(holders):
            totals[holder] += each + (place < spare)
    return totals
