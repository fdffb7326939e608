"""A subscriber's versions from a sync folder."""

import time
from collections.abc import Callable
from typing import NamedTuple

from shardwise.base.sizes import format_bytes
from shardwise.errors import InputError, LayoutError, MissingObjectError
from shardwise.weights.adapters.describe import Description
from shardwise.weights.layout import Holding
from shardwise.weights.sync.bucket import records
from shardwise.weights.sync.bucket.downloads import Downloads
from shardwise.weights.sync.bucket.folder import Folder
from shardwise.weights.sync.bucket.history import Histories, History
from shardwise.weights.sync.bucket.memory import ProvedMemory
from shardwise.weights.sync.bucket.overlaps import Overlaps, find_overlaps
from shardwise.weights.sync.bucket.records import Push, Tiling
from shardwise.weights.sync.bucket.update import Targets, Update
from shardwise.weights.sync.feed import Arrival, Wanted
from shardwise.weights.sync.messages import Stamp
from shardwise.weights.sync.rounds import Round, devices_of

_LEAST_TILES = 4  # in a budget: three and a half for one lane, and the rest for the proof's scratch
_FIRST_BYTES = 2 << 20  # read before the first write, so that a store that fails at once leaves the weights whole


class _Plan(NamedTuple):
    stages: list[Holding]
    tilings: dict[int, bytes]  # of the ranks that it reads from
    overlaps: list[Overlaps]


class _Fetched(NamedTuple):
    stamp: Stamp
    base: Stamp | None
    pushes: dict[int, Push]
    update: Update


class BucketFeed:
    """A `Feed`. Nothing in the store knows of it, so it holds no lease, and a slow pull can lose its version."""

    def __init__(self, url: str) -> None:
        self._folder = Folder(url)
        self._downloads = Downloads(self._folder)
        self._histories = Histories(self._folder, self._downloads)
        self._plan: _Plan | None = None
        self._started = 0.0  # when the pull under way had found its version
        self._budget = 0
        self._memory: ProvedMemory | None = None
        self._rounds: list[Round] = []
        self._targets: Targets | None = None
        self._held: dict[int, Push] = {}  # by rank: what the memory was last brought to
        self._fetched: _Fetched | None = None

    def aim_at(self, description: Description, rounds: list[Round], budget: int) -> None:
        self._downloads.devices = devices_of(description, rounds)
        self._downloads.share_out(budget, tile_bytes=0)  # for the indexes, until the tiles are known
        self._memory = ProvedMemory(description, budget // 8, self._downloads)
        self._rounds, self._budget = rounds, budget

    def release_targets(self) -> None:
        self._memory = self._targets = None
        self._rounds, self._held = [], {}
        self._drop_fetched()

    def fetch(self, wanted: Wanted) -> Stamp:
        return self._fetch(wanted, self._budget).stamp

    def pull(self, wanted: Wanted, begin_writing: Callable[[Stamp], None]) -> Arrival:
        self._started = time.perf_counter()
        fetched = self._fetched
        if not (fetched and wanted.exact and (fetched.stamp.version, fetched.base) == (wanted.version, wanted.holds)):
            del fetched  # so that its memory is free for the next
            fetched = self._fetch(wanted, _FIRST_BYTES)
        stamp, _, pushes, update = fetched
        try:
            begin_writing(stamp)
            with self._folder.as_sync_errors():
                update.write()
            self._held = pushes
            seconds = time.perf_counter() - self._started
            return Arrival(stamp, self._downloads.bytes, seconds, "store", update.is_delta, verified=True)
        finally:
            self._drop_fetched()

    def close(self) -> None:
        self.release_targets()
        self._downloads.close()

    def _drop_fetched(self) -> None:
        self._fetched = None
        self._downloads.kept.clear()
        self._downloads.bytes = 0

    def _fetch(self, wanted: Wanted, most_bytes: int) -> _Fetched:
        """A version that is deleted before anything is written gives way to a newer one, while there is time."""
        self._folder.set_patience(wanted.timeout)
        deadline = time.monotonic() + wanted.timeout
        with self._folder.as_sync_errors():
            stamp = self._folder.wait_for(wanted.version, wanted.exact, wanted.timeout)
            self._started = time.perf_counter()
            if self._fetched and (self._fetched.stamp, self._fetched.base) == (stamp, wanted.holds):
                return self._fetched
            while True:
                try:
                    self._fetched = self._prepare(stamp, wanted.holds, most_bytes)
                    return self._fetched
                except MissingObjectError:
                    lost, stamp = stamp, self._folder.wait_for(wanted.version, wanted.exact, 0)
                    if stamp == lost or time.monotonic() > deadline:
                        raise

    def _prepare(self, stamp: Stamp, base: Stamp | None, most_bytes: int) -> _Fetched:
        self._drop_fetched()
        targets, histories = self._targets_for(stamp)
        if (least := _LEAST_TILES * targets.largest_tile) > self._budget:
            raise InputError(
                f"the tiles in {self._folder.url} need {format_bytes(least)} of the budget, "
                f"and {format_bytes(self._budget)} are free for them; raise it"
            )
        lane_bytes = self._downloads.share_out(self._budget, targets.largest_tile)
        room = self._budget - lane_bytes - targets.memory.scratch_bytes
        update = Update(targets, histories, self._held if base else {}, self._downloads, room)
        update.fetch_ahead(most_bytes)
        return _Fetched(stamp, base, {rank: history.chain[-1] for rank, history in histories.items()}, update)

    def _targets_for(self, stamp: Stamp) -> tuple[Targets, dict[int, History]]:
        """The plan is kept while the ranks that it reads from have the same tiles. The others' are then not read."""
        assert self._memory
        roots = dict(enumerate(self._histories.roots(stamp)))
        stages: list[Holding] = [self._memory.pieces, *(each.pieces for each in self._rounds)]
        plan, histories = self._plan, {}
        if plan and plan.tilings.keys() <= roots.keys():
            histories = self._histories.read(stamp, {rank: roots[rank] for rank in plan.tilings})
        tilings = {rank: history.tiling for rank, history in histories.items()}
        if plan is None or plan.stages != stages or plan.tilings != tilings:
            histories = self._histories.read(stamp, roots)
            plan = self._plan = self._plan_for(stages, histories)
            self._targets = None
        self._targets = self._targets or Targets(self._memory, self._rounds, plan.overlaps)
        return self._targets, histories

    def _plan_for(self, stages: list[Holding], histories: dict[int, History]) -> _Plan:
        where = f"a tiling in {self._folder.url}"
        overlaps = find_overlaps([records.decode(each.tiling, Tiling, where) for each in histories.values()], stages)
        for pieces, stage in zip(stages[1:], overlaps[1:], strict=True):
            for tile, (first, *_) in stage.items():
                if tile.dtype.startswith("float8"):
                    name = pieces[first.target].name
                    raise LayoutError(f"{name} is quantised already: subscribe to it and its scale as plain tensors")
        ranks = sorted({tile.rank for stage in overlaps for tile in stage})
        return _Plan(stages, {rank: histories[rank].tiling for rank in ranks}, overlaps)
