"""How the ranks of one save or restore agree.

They use the process group's key-value store and not its collectives: that works from a background
thread, needs no device, and can say which rank is missing.
"""

import os
import time
import weakref
import zlib
from collections.abc import Callable
from types import NoneType
from typing import Generic, TypeVar

import msgspec
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from shardwise.base.wire import Refusal
from shardwise.errors import CheckpointError, DeadlineError, ShardwiseError, StoreError, listed

_LONGEST_POLL_SECONDS = 0.05
_operations: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()

Result = TypeVar("Result")


class _Outcome(msgspec.Struct, Generic[Result]):
    failure: Refusal | None
    result: Result | None


class Peers:
    def __init__(self, group: dist.ProcessGroup | None, timeout: float) -> None:
        """Every rank makes one for each operation, in the same order."""
        group = group or (dist.group.WORLD if dist.is_available() and dist.is_initialized() else None)
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)
        self._timeout, self._round = timeout, 0
        if group and self.size > 1:
            _operations[group] = _operations.get(group, 0) + 1
            restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun keeps its store over restarts
            self._store = PrefixStore(f"shardwise/{restarts}/{_operations[group]}", group.get_group_store())

    def together(self, work: Callable[[], Result], kind: type[Result]) -> list[Result]:
        """Each rank's result of `work`. If it fails on any rank, it fails on all."""
        try:
            result, failure = work(), None
        except StoreError as error:
            result, failure = None, CheckpointError(str(error))
        except OSError as error:
            result, failure = None, CheckpointError(f"{error.filename or 'a checkpoint file'}: {error.strerror}")
        except Exception as error:
            result, failure = None, error  # type: ignore[assignment]
        if self.size == 1:
            if failure:
                raise failure
            return [result]  # type: ignore[list-item]
        known = failure if isinstance(failure, ShardwiseError) else CheckpointError(f"rank {self.rank}: {failure!r}")
        ours = msgspec.msgpack.encode(_Outcome(Refusal.of(known) if failure else None, result))
        outcomes = [msgspec.msgpack.decode(each, type=_Outcome[kind]) for each in self._exchange(ours)]  # type: ignore[valid-type]
        if failure:
            raise failure
        for outcome in outcomes:
            if outcome.failure:
                raise outcome.failure.error()
        return [outcome.result for outcome in outcomes]  # type: ignore[misc]

    def agree(self, work: Callable[[], Result]) -> Result:
        """This rank's result of `work`, once it has succeeded on all."""
        ours: list[Result] = []
        self.together(lambda: ours.append(work()), NoneType)
        return ours[0]

    def _exchange(self, ours: bytes) -> list[bytes]:
        self._round += 1
        keys = [f"{self._round}/{rank}" for rank in range(self.size)]
        started = time.monotonic()
        try:
            self._store.set(keys[self.rank], zlib.compress(ours, 1))  # type: ignore[arg-type]
            while not self._store.check(keys):
                if (waited := time.monotonic() - started) > self._timeout:
                    late = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
                    raise DeadlineError(f"rank {listed(late)} did not take part within {self._timeout:g} s")
                time.sleep(min(_LONGEST_POLL_SECONDS, 2e-4 + waited / 20))
            theirs = [zlib.decompress(each) for each in self._store.multi_get(keys)]
            self._store.delete_key(f"{self._round - 1}/{self.rank}")  # whoever reached this round has read it
            self._leave_together(started)
        except dist.DistError as error:
            raise CheckpointError(f"lost the other ranks: {error}") from None
        return theirs

    def _leave_together(self, started: float) -> None:
        """Rank 0 may host the store, so it must not return, and perhaps exit, before the others have read."""
        key = f"{self._round}/read"
        read = self._store.add(key, 1)
        while self.rank == 0 and read < self.size and time.monotonic() - started < self._timeout:
            time.sleep(2e-4)
            read = self._store.add(key, 0)
        if self.rank == 0:
            self._store.delete_key(key)
