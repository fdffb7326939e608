"""Take tensors' memory away while the other side of a colocated run needs it. The tensors stay the same objects."""

from collections.abc import Iterable
from pathlib import Path

import torch

from shardwise.weights import device, disk

_BYTES_AT_ONCE = 16 << 20


class Parking:
    """Both moves may be repeated, or follow one that failed half-way: a storage is always whole in one place."""

    def __init__(self, tier: str, folder: Path) -> None:
        self._tier, self._folder = tier, folder
        self._accelerators = {device.current()} - {device.HOST}
        self._space = torch.empty(0, dtype=torch.uint8)
        self._parked: list[tuple[torch.UntypedStorage, torch.Tensor]] = []

    def park(self, tensors: Iterable[torch.Tensor]) -> None:
        storages = {each.untyped_storage()._cdata: each.untyped_storage() for each in tensors}.values()
        if not any(storage.nbytes() for storage in storages):
            return
        self.unpark()
        if len(self._space) != (nbytes := sum(storage.nbytes() for storage in storages)):
            self._space = self._allocate(nbytes)
        for storage, place in zip(storages, self._space.split([each.nbytes() for each in storages]), strict=True):
            _copy(place, _bytes_of(storage))
            self._parked.append((storage, place))
            if not storage.resizable():  # a direct push has moved it into shared memory
                storage._swap_data_ptr_(torch.UntypedStorage(len(place)))  # type: ignore[attr-defined]
            storage.resize_(0)
        device.finish_copies(self._accelerators)
        device.return_freed_memory()

    def unpark(self) -> None:
        while self._parked:
            storage, place = self._parked[-1]
            storage.resize_(len(place))
            _copy(_bytes_of(storage), place)
            self._parked.pop()
        device.finish_copies(self._accelerators)

    def _allocate(self, nbytes: int) -> torch.Tensor:
        if self._tier == "disk":
            return disk.allocate(nbytes, self._folder)
        return device.host_buffer(nbytes, self._accelerators)


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    for into, part in zip(target.split(_BYTES_AT_ONCE), source.split(_BYTES_AT_ONCE), strict=True):
        into.copy_(part, non_blocking=True)  # to or from a file's pages, which are not pinned, the host still waits
        disk.release(into)
        disk.release(part)
