"""How the ranks of one start of a publisher find each other, without waiting for each other.

A life has one seat for each rank, and a conditional write takes it. A rank that finds its seat in the newest life
taken must belong to a later start, so it begins the next life.
"""

import secrets

import torch.distributed as dist

from shardwise.errors import MissingObjectError, SyncError
from shardwise.weights.sync.bucket import records
from shardwise.weights.sync.bucket.folder import Folder, life_name, life_record_name, number_of
from shardwise.weights.sync.bucket.records import DamagedObjectError, LifeRecord

_MOST_TRIES = 20


def new_token() -> str:
    return secrets.token_hex(6)


def launch_of_process_group(world_size: int) -> str | None:
    """A token that the ranks agree on, if they are the default group. It keeps them out of another launch's seats."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() == world_size):
        return None
    store = dist.distributed_c10d._get_default_store()
    return store.compare_set("shardwise/launch", "", new_token()).decode()


class RankSeat:
    """One rank's place in a life."""

    def __init__(self, folder: Folder, rank: int, world_size: int, launch: str | None) -> None:
        self._folder, self._rank, self._world_size, self._launch = folder, rank, world_size, launch
        self.life = self._join()

    def follow(self, number: int) -> bool:
        """Move to a later life, if this seat is free there. Only a rank that has pushed nothing may."""
        life = None if self._folder.only_life else self._take(number)
        self.life = life or self.life
        return life is not None

    def _join(self) -> str:
        folder = self._folder
        if folder.only_life:
            if self._take(number_of(folder.only_life)) != folder.only_life:
                raise SyncError(f"{folder.url}/{folder.only_life} has no place for rank {self._rank}")
            return folder.only_life
        for _ in range(_MOST_TRIES):
            newest = max(folder.survey().begun, default=0)
            if newest and (life := self._take(newest)):
                return life
            record = LifeRecord(new_token(), self._world_size, self._launch)
            folder.store.create(life_record_name(newest + 1), records.pack(record))  # or another rank just has
        raise SyncError(f"other publishers keep starting at {folder.url}; give each its own URL")

    def _take(self, number: int) -> str | None:
        try:
            record = self._folder.read(life_record_name(number), LifeRecord)
        except (DamagedObjectError, MissingObjectError):
            return None
        if (record.world_size, record.launch) != (self._world_size, self._launch):
            return None
        life = life_name(number, record.token)
        return life if self._folder.store.create(f"{life}/seats/{self._rank}", new_token().encode()) else None
