"""Take a publisher's own memory as a reader's weights, where the two take turns on one device."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from shardwise.base.wire import ConnectionLostError
from shardwise.errors import DeadlineError, InputError, SyncError
from shardwise.weights import device, disk
from shardwise.weights.adapters.shard import State
from shardwise.weights.adapters.watch import WatchedState
from shardwise.weights.layout import plan
from shardwise.weights.sync import messages as m
from shardwise.weights.sync.client import LEAST_PATIENCE, CatalogClient
from shardwise.weights.sync.transfer import read_for
from shardwise.weights.transport import address as addresses
from shardwise.weights.transport import shm
from shardwise.weights.transport.packing import Read


class CannotShareError(InputError):
    """These weights must be copied instead. The text completes "because"."""


class _Match(NamedTuple):
    """One of the reader's storages, and the publisher's bytes that can take its place."""

    own: torch.UntypedStorage
    theirs: torch.UntypedStorage
    start: int


class SharingReader:
    """Puts the memory of a one-rank publisher in direct mode under the tensors of `state`, which are then only read.

    A pull keeps its lease, so the publisher's `reclaim` waits for `give_back`.
    """

    def __init__(self, state: State, address: str, name: str) -> None:
        where = addresses.parse(address)
        self._secret = addresses.secret_for(None, where[0])
        self._watched = WatchedState(state)
        self._session = CatalogClient(where, self._secret, lambda: m.JoinAsReader(name, "shm", None), lambda _: None)
        self._mapped: shm.MappedMemory | None = None
        self._mapped_for: tuple[str, int, int] | None = None  # the publisher's life and epoch, and our generation
        self._storages: list[torch.UntypedStorage] = []  # ours, while they point at its memory
        self.holds: m.Stamp | None = None

    def pull(self, version: int, timeout: float) -> None:
        """Lease exactly that version. After any error the weights hold none."""
        self.give_back()
        self._watched.refresh()
        self._session.patience = max(timeout, LEAST_PATIENCE)
        lease = self._session.acquire(m.Acquire(version, True, timeout, None, 0))
        try:
            if self._mapped_for != (lease.stamp.life, lease.epoch, self._watched.generation):
                self._map()
                self._mapped_for = lease.stamp.life, lease.epoch, self._watched.generation
            revoked = self._session.release(m.Release("copied", keep=True))
        except BaseException:
            self._session.close()  # which ends the lease; the next pull joins again
            raise
        if revoked:
            raise SyncError(f"the pull of version {version} failed: the lease was revoked, as {revoked}")
        self.holds = lease.stamp

    def give_back(self) -> None:
        """Stop reading the weights, so that the publisher may change them. Raises if it has not waited for this."""
        held, self.holds = self.holds, None
        if held:
            device.synchronize({storage.device for storage in self._storages} - {device.HOST})
            if revoked := self._session.release(m.Release("untouched")):
                raise SyncError(
                    f"version {held.version} may have changed while it was in use: the lease was revoked, as {revoked}"
                )

    def close(self) -> None:
        """The tensors get memory of their own again, which is not filled."""
        self.holds = None
        device.synchronize({storage.device for storage in self._storages} - {device.HOST})
        self._unmap()
        self._session.close()

    def _map(self) -> None:
        try:
            disk.require_moving_storages("sharing them")
        except InputError as error:
            raise CannotShareError(str(error)) from None
        holders, directory = self._session.ranks()
        description, endpoint = self._watched.description, holders[0].endpoint
        devices = device.accelerators(description.views)
        if len(holders) > 1 or not endpoint.revision:
            raise CannotShareError("the publisher has several ranks, or runs an earlier shardwise")
        # By identity: another accelerator's memory is opened as if it were this one's, but is slower to read.
        if not shm.can_map(holders[0]) or set(endpoint.devices) != set(map(device.identity, devices)):
            raise CannotShareError("the publisher is on another host or device")
        reads = [read_for(copy, description) for copy in plan(directory, description.pieces, 0)]
        try:
            mapped = shm.MappedMemory(holders[0], self._secret, self._session.patience, devices)
        except (ConnectionLostError, DeadlineError):
            raise  # the publisher has gone, and a copy would fail too
        except SyncError as error:
            raise CannotShareError(str(error)) from None
        try:
            if len(mapped.slots) > 1:
                raise CannotShareError('the publisher is not in mode="direct"')
            matches = _match(reads, mapped.views(reads, mapped.slots[0]))
        except BaseException:
            mapped.close()
            raise
        for own, theirs, start in matches:
            own._swap_data_ptr_(theirs[start : start + own.nbytes()])  # type: ignore[attr-defined]
        storages = {match.own._cdata: match.own for match in matches}
        self._storages = [storage for storage in self._storages if storage._cdata not in storages]
        self._unmap()
        self._mapped, self._storages = mapped, list(storages.values())
        self._watched.accept_move()
        device.return_freed_memory()

    def _unmap(self) -> None:
        while self._storages:
            storage = self._storages.pop()
            storage._swap_data_ptr_(torch.UntypedStorage(storage.nbytes(), device=storage.device))  # type: ignore[attr-defined]
        if self._mapped:
            self._mapped.close()
        self._mapped = self._mapped_for = None


def _match(reads: list[Read], sources: Iterable[torch.Tensor]) -> list[_Match]:
    """Each of the reader's storages must be one run of the publisher's bytes, with every element in its place."""
    matches: dict[int, _Match] = {}
    unfilled: dict[int, tuple[int, str]] = {}  # the bytes of each storage that no read has covered, and a name in it
    for read, source in zip(reads, sources, strict=True):
        target = read.target
        if (target.dtype, target.device) != (source.dtype, source.device):
            raise CannotShareError(
                f"{read.name} is {target.dtype} on {target.device} here, and {source.dtype} on {source.device} there"
            )
        own, theirs = target.untyped_storage(), source.untyped_storage()
        start = int(source.storage_offset() - target.storage_offset()) * target.itemsize
        match = matches.setdefault(own._cdata, _Match(own, theirs, start))
        if _steps(target) != _steps(source) or (match.theirs._cdata, match.start) != (theirs._cdata, start):
            raise CannotShareError(f"{read.name} is laid out differently in the publisher's memory")
        unfilled[own._cdata] = unfilled.get(own._cdata, (own.nbytes(), ""))[0] - target.nbytes, read.name
    for nbytes, name in unfilled.values():
        if nbytes:
            raise CannotShareError(f"{name} shares its storage with something that is not synced")
    return list(matches.values())


def _steps(tensor: torch.Tensor) -> list[int]:
    """The strides that matter."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
