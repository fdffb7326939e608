"""One publisher rank's pushes to a sync folder."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec
import numpy as np
import xxhash

from shardwise.base.sizes import format_bytes
from shardwise.errors import InputError, StoreError, SyncError
from shardwise.weights.adapters.describe import Description
from shardwise.weights.layout import Piece
from shardwise.weights.store import LEAST_PART_BYTES, MOST_PARTS
from shardwise.weights.sync import staging
from shardwise.weights.sync.bucket import records
from shardwise.weights.sync.bucket.folder import Folder, Survey, index_name, tiles_name, version_name
from shardwise.weights.sync.bucket.lives import RankSeat, new_token
from shardwise.weights.sync.bucket.records import IndexRecord, Push, VersionRecord
from shardwise.weights.sync.bucket.slots import Content, TiledSlots
from shardwise.weights.sync.bucket.tiles import cut_into_tiles
from shardwise.weights.sync.messages import Stamp

_PART_BYTES = 16 << 20
_MOST_PARTS_AT_ONCE = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WriterOptions:
    rank: int
    world_size: int
    launch: str | None
    full_every: int  # 1 writes no deltas
    slots: staging.Slots
    budget: int
    timeout: float


class BucketWriter:
    """A push writes the tiles, then their index. The rank that finds every index there writes the version's record."""

    def __init__(self, url: str, options: WriterOptions) -> None:
        self._folder, self._options = Folder(url), options
        self._folder.set_patience(options.timeout)
        with self._folder.as_sync_errors():
            self._seat = RankSeat(self._folder, options.rank, options.world_size, options.launch)
        self._slots: TiledSlots | None = None
        self._chain: list[Push] = []  # what the next push may build on
        self._has_written = False

    @property
    def own_address(self) -> str:
        return f"{self._folder.url}/{self._seat.life}"

    def aim_at(self, description: Description, pieces: list[Piece]) -> None:
        """Push this memory, as these pieces, from now on. If it has only moved, the next push can be a delta."""
        if self._slots and self._slots.tiling.pieces == pieces:
            self._slots.aim_at(description)
            return
        self._slots, self._chain = None, []  # first, so that two sets of slots never exist together
        self._parts = _upload_parts(sum(piece.nbytes for piece in pieces), self._options)
        tiling = cut_into_tiles(pieces, self._options.world_size)
        self._slots = TiledSlots(tiling, description, self._options.slots, self._options.budget)

    def push(self, version: int) -> None:
        with self._folder.as_sync_errors():
            survey = self._check_seat()
            stamp = Stamp(self._seat.life, version)
            earlier = self._chain if len(self._chain) < self._options.full_every else []
            # Readers may or may not have seen a push that fails, so nothing must build on it.
            self._chain, self._has_written = [], True
            chain = [*earlier, Push(version, new_token())]
            self._write_part(stamp, chain)
            exists = self._complete(stamp)
            self._chain = chain
        if exists:
            try:
                self._folder.delete_unneeded(survey, stamp)
            except (StoreError, SyncError) as error:
                log.warning("version %d is published, but older ones stay until a later push: %s", version, error)

    def _check_seat(self) -> Survey:
        survey = self._folder.survey()
        if not survey.is_over(self._seat.life):
            return survey
        # The seat may be one that an earlier start left free, which this rank took before its own start had a life.
        if not self._has_written and survey.begun and self._seat.follow(survey.begun[-1]):
            return survey
        raise SyncError(
            f"rank {self._options.rank} has lost its place at {self._folder.url}: another publisher has started "
            "there, or the folder was deleted. All ranks must start together, with one world_size"
        )

    def _write_part(self, stamp: Stamp, chain: list[Push]) -> None:
        slots, rank, store = self._slots, self._options.rank, self._folder.store
        assert slots
        slot = (len(chain) - 1) % 2
        slots.fill(slot)
        if len(chain) == 1:
            contents, tiling = slots.whole(slot), msgspec.msgpack.encode(slots.tiling)
        else:
            contents, tiling = slots.changed(slot, base=1 - slot), b""
        rows: list[tuple[int, int, int]] = []
        store.write_parts(tiles_name(stamp.life, rank, chain[-1]), _noting(contents, rows), *self._parts)
        index = IndexRecord(chain, np.array(rows, records.TABLE).tobytes(), tiling)
        store.write(index_name(stamp, rank, chain[0].version), records.pack(index))

    def _complete(self, stamp: Stamp) -> bool:
        """Every rank lists after it has written, so at least one of them sees all."""
        roots = self._folder.roots_written(stamp)
        if len(roots) < self._options.world_size:
            return False
        self._folder.store.write(version_name(stamp), records.pack(VersionRecord(list(roots.values()))))
        return True


def _upload_parts(total: int, options: WriterOptions) -> tuple[int, int]:
    """The size of an upload's parts, and how many travel at once. From host slots they are not copies."""
    part_bytes = max(min(options.budget // 8, _PART_BYTES), LEAST_PART_BYTES, total // MOST_PARTS + 1)
    if options.slots == "host":
        return part_bytes, _MOST_PARTS_AT_ONCE
    if (least := min(total, 3 * part_bytes)) > options.budget:
        raise InputError(f'an upload from slots="device" needs a budget of at least {format_bytes(least)}')
    return part_bytes, min(max(options.budget // 2 // part_bytes - 1, 1), _MOST_PARTS_AT_ONCE)


def _noting(contents: Iterable[Content], rows: list[tuple[int, int, int]]) -> Iterator[bytes | memoryview]:
    """The bytes of the tiles. Each tile's row of the table is added to `rows`."""
    for data, changes in contents:
        rows.append((len(data), changes, xxhash.xxh3_64_intdigest(data)))
        if len(data):
            yield data
