"""What a reader knows of one rank's pushes, and which of their bytes make up a tile."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardwise.errors import SyncError
from shardwise.weights.sync.bucket import records
from shardwise.weights.sync.bucket.downloads import Blob, Downloads
from shardwise.weights.sync.bucket.folder import Folder, index_name, tiles_name, version_name
from shardwise.weights.sync.bucket.records import IndexRecord, Push, VersionRecord
from shardwise.weights.sync.messages import Stamp


class _Table:
    """Where each tile lies in one push's object."""

    def __init__(self, life: str, rank: int, index: IndexRecord) -> None:
        self.tiling, self._name = index.tiling, tiles_name(life, rank, index.chain[-1])
        self._rows = np.frombuffer(index.table, records.TABLE)
        self._stops = np.cumsum(self._rows["size"], dtype=np.int64)

    def blob(self, tile: int) -> Blob:
        size, changes, checksum = self._rows[tile].item()
        return Blob(self._name, int(self._stops[tile]) - size, size, changes, checksum)


class History(NamedTuple):
    """One rank's pushes, from a full one to the version that is wanted."""

    chain: list[Push]
    tables: list[_Table]

    @property
    def tiling(self) -> bytes:
        return self.tables[0].tiling

    def blobs(self, tile: int, since: Push | None = None) -> list[Blob]:
        """What brings a tile from that push, or from nothing, to the last. Only the first may be the whole tile."""
        first = self.chain.index(since) + 1 if since else 0
        blobs = []
        for table in reversed(self.tables[first:]):
            blob = table.blob(tile)
            if blob.size:
                blobs.append(blob)
            if blob.is_whole:
                break
        return blobs[::-1]


class Histories:
    """Reads the indexes of a version's ranks. Those of earlier pushes are kept from one version to the next."""

    def __init__(self, folder: Folder, downloads: Downloads) -> None:
        self._folder, self._downloads = folder, downloads
        self._known: dict[Push, _Table] = {}

    def roots(self, stamp: Stamp) -> list[int]:
        return self._folder.read(version_name(stamp), VersionRecord).roots

    def read(self, stamp: Stamp, roots: dict[int, int]) -> dict[int, History]:
        """For the ranks in `roots`."""

        def read_index(rank: int, version: int) -> IndexRecord:
            return self._folder.read(index_name(Stamp(stamp.life, version), rank, roots[rank]), IndexRecord)

        def read_all(wanted: list[tuple[int, int]]) -> Iterator[tuple[int, IndexRecord]]:
            for (rank, _), index in zip(wanted, self._downloads.map(read_index, wanted), strict=True):
                self._known[index.chain[-1]] = _Table(stamp.life, rank, index)
                yield rank, index

        chains = {rank: index.chain for rank, index in read_all([(rank, stamp.version) for rank in roots])}
        pushes = [(rank, push) for rank, chain in chains.items() for push in chain]
        list(read_all([(rank, push.version) for rank, push in pushes if push not in self._known]))
        for rank, push in pushes:
            if push not in self._known:
                raise SyncError(f"rank {rank}'s index of version {push.version} in {self._folder.url} was replaced")
        self._known = {push: self._known[push] for _, push in pushes}
        return {rank: History(chain, [self._known[push] for push in chain]) for rank, chain in chains.items()}
