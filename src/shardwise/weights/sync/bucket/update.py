"""The work of bringing a reader to one version: what can be done while it serves, and the rest.

A tile whose last version the reader holds is edited in place. Any other is rebuilt.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwise.errors import listed
from shardwise.weights import device
from shardwise.weights.layout.dtypes import DTYPES
from shardwise.weights.sync.bucket.downloads import Blob, Downloads
from shardwise.weights.sync.bucket.history import History
from shardwise.weights.sync.bucket.memory import ProvedMemory, ReadyEdits
from shardwise.weights.sync.bucket.overlaps import Overlaps, StoredTile
from shardwise.weights.sync.bucket.rebuild import Rebuilder
from shardwise.weights.sync.bucket.records import Push
from shardwise.weights.sync.rounds import Round
from shardwise.weights.transport import changes as coding

log = logging.getLogger(__name__)


class Targets:
    """A reader's memory, with the tiles that fill it."""

    def __init__(self, memory: ProvedMemory, rounds: list[Round], overlaps: list[Overlaps]) -> None:
        self.memory, self.in_place = memory, overlaps[0]
        self.rounds = list(zip(rounds, overlaps[1:], strict=True))
        sizes = (tile.numel * DTYPES[tile.dtype].itemsize for stage in overlaps for tile in stage)
        self.largest_tile = max(sizes, default=0)  # in bytes
        self.tiles_of: dict[int, set[StoredTile]] = defaultdict(set)  # by batch
        self.editable = set(self.in_place)
        stored_in: dict[int, str] = {}
        for tile, overlaps_of_tile in self.in_place.items():
            for overlap in overlaps_of_tile:
                self.tiles_of[memory.batch_of[overlap.target]].add(tile)
                held = memory.pieces[overlap.target].dtype
                if stored_in.setdefault(overlap.target, tile.dtype) != tile.dtype or not _keeps_bits(held, tile.dtype):
                    self.editable.discard(tile)


@dataclass
class _Wave:
    """Batches whose decoded changes fit the budget together."""

    batches: list[int] = field(default_factory=list)
    tiles: set[StoredTile] = field(default_factory=set)
    nbytes: int = 0


class _Room(NamedTuple):
    ahead: int  # for a wave, and what else is fetched before it is needed
    passing: int  # for the temporaries of one batch, or the deltas of the tiles that are being rebuilt


class Update:
    def __init__(
        self, targets: Targets, histories: dict[int, History], held: dict[int, Push], downloads: Downloads, room: int
    ) -> None:
        """Fetches and decodes the first wave. `held` has each rank's push that the reader's memory is known to hold."""
        self._targets, self._histories, self._downloads = targets, histories, downloads
        self._room = _Room(room - room // 4, room // 4)
        self._rebuilder = Rebuilder(histories, downloads, self._room.passing)
        self._deltas: dict[StoredTile, list[Blob]] = {}
        self._rebuilt: set[StoredTile] = set()
        self.is_delta = bool(targets.in_place)
        self._sort_tiles(held)
        self._waves = self._plan_waves()
        self._ready = self._make_ready(self._waves[0])

    def fetch_ahead(self, most_bytes: int) -> None:
        """Download the first of the tiles that will be rebuilt, into the room that the edits leave."""
        tiles = [*sorted(self._rebuilt), *(tile for _, overlaps in self._targets.rounds for tile in overlaps)]
        room = self._room.ahead - max(wave.nbytes for wave in self._waves)
        self._downloads.keep((blob for tile in tiles for blob in self._rebuilder.blobs(tile)), min(room, most_bytes))

    def write(self) -> None:
        memory, devices = self._targets.memory, self._downloads.devices
        self._apply_ready()
        for wave in self._waves[1:]:
            self._ready = self._make_ready(wave)
            self._apply_ready()

        in_place = {tile: self._targets.in_place[tile] for tile in sorted(self._rebuilt)}
        self._rebuilder.write(in_place, memory.views)
        memory.accept({memory.batch_of[overlap.target] for overlaps in in_place.values() for overlap in overlaps})

        for each, overlaps in self._targets.rounds:
            each.begin()
            device.synchronize(devices)
            self._rebuilder.write(overlaps, each.landings)
            each.finish()
            device.synchronize(devices)

    def _sort_tiles(self, held: dict[int, Push]) -> None:
        """Into those that are unchanged, edited and rebuilt."""
        for tile in self._targets.in_place:
            history, since = self._histories[tile.rank], held.get(tile.rank)
            if since not in history.chain:
                self._read_anew([tile])
            elif blobs := history.blobs(tile.number, since):
                if blobs[0].is_whole:
                    self._rebuilt.add(tile)
                elif tile in self._targets.editable:
                    self._deltas[tile] = blobs
                else:
                    self._read_anew([tile])

    def _read_anew(self, tiles: Iterable[StoredTile]) -> None:
        self._rebuilt.update(tiles)
        self.is_delta = False

    def _plan_waves(self) -> list[_Wave]:
        waves = [_Wave()]
        for batch, tiles in sorted(self._targets.tiles_of.items()):
            if tiles <= self._rebuilt:
                continue
            edited = tiles & self._deltas.keys()
            if self._decoded_bytes(edited) > self._room.passing:
                self._read_anew(tiles)
                continue
            if waves[-1].nbytes + self._decoded_bytes(edited - waves[-1].tiles) > self._room.ahead:
                waves.append(_Wave())
            waves[-1].nbytes += self._decoded_bytes(edited - waves[-1].tiles)
            waves[-1].tiles |= edited
            waves[-1].batches.append(batch)
        return waves

    def _decoded_bytes(self, tiles: Iterable[StoredTile]) -> int:
        """The blobs, and for each change its place, its step, and the old and new values."""
        total = 0
        for tile in tiles:
            itemsize = self._targets.memory.pieces[self._targets.in_place[tile][0].target].itemsize
            total += sum(blob.size + blob.changes * (8 + 3 * itemsize) for blob in self._deltas[tile])
        return total

    def _make_ready(self, wave: _Wave) -> list[ReadyEdits]:
        memory, downloads = self._targets.memory, self._downloads
        tiles = sorted(wave.tiles - self._rebuilt)
        downloads.keep((blob for tile in tiles for blob in self._deltas[tile]), self._room.ahead)
        shares: dict[int, dict[int, list[coding.Changes]]] = {batch: defaultdict(list) for batch in wave.batches}
        dtypes = {}
        for tile in tiles:
            dtype = device.dtype_named(tile.dtype)
            deltas = [coding.decode(downloads.take(blob), tile.numel, dtype) for blob in self._deltas[tile]]
            changes = coding.merge(deltas)
            for overlap in self._targets.in_place[tile]:
                batch = memory.batch_of[overlap.target]
                if batch in shares and len((share := overlap.share_of(changes)).places):
                    shares[batch][overlap.target].append(share)
                    dtypes[overlap.target] = dtype

        ready, spoilt = [], []
        for batch in wave.batches:
            spans = {span: (coding.merge(parts), dtypes[span]) for span, parts in shares.pop(batch).items()}
            if edits := memory.foresee(batch, spans):
                ready.append(edits)
            else:
                spoilt.append(batch)
        self._repair(spoilt)
        return ready

    def _apply_ready(self) -> None:
        ready, self._ready = self._ready, []
        self._repair(self._targets.memory.apply(ready))

    def _repair(self, batches: list[int]) -> None:
        if batches:
            names = listed(self._targets.memory.names_in(batches))
            log.warning("weights had changed since the last pull, so these are read again: %s", names)
            self._read_anew(tile for batch in batches for tile in self._targets.tiles_of[batch])


def _keeps_bits(held: str, stored: str) -> bool:
    """Whether a value in the reader's dtype still tells the stored one's bits."""
    return held == stored or DTYPES[held].holds(DTYPES[stored])
