"""Let another process on this host read an accelerator's memory."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import msgspec
import torch

from shardwise.errors import SyncError
from shardwise.weights.device.choice import count, kind
from shardwise.weights.device.cuda import NO_COUNTER
from shardwise.weights.device.driver import DRIVERS


class SharedAllocation(msgspec.Struct, frozen=True, array_like=True):
    """A handle of one storage. The last four fields are for readers that pass them on to torch, and never change."""

    device: str
    handle: bytes
    nbytes: int
    offset: int
    counter_handle: bytes = NO_COUNTER
    counter_offset: int = 0
    event_handle: bytes | None = b""
    event_sync_required: bool = False


# By process, as a fork inherits it. A process cannot open its own handles.
_shared_here: dict[tuple[int, SharedAllocation], list[torch.UntypedStorage]] = {}


def identity(device: torch.device) -> str:
    """A name for the device that is the same in every process, which its index is not."""
    return DRIVERS[device.type].identity(device) if device.type in DRIVERS else str(device)


def shareable() -> dict[str, torch.device]:
    """Each device here whose memory another process can hand us, by identity."""
    if kind() not in DRIVERS:
        return {}
    devices = [torch.device(kind(), index) for index in range(count())]
    return {identity(device): device for device in devices}


def reachable_from(device: torch.device) -> list[int]:
    """The indices of the devices whose shared memory `device` can read directly."""
    return [other.index for other in shareable().values() if DRIVERS[device.type].reaches(device, other)]


@contextmanager
def shared(storage: torch.UntypedStorage) -> Iterator[SharedAllocation]:
    """A handle for one reader. Until this ends, the memory is not given back, even if the storage is freed."""
    try:
        handle, offset, release = DRIVERS[storage.device.type].export(storage)
    except RuntimeError as error:
        raise SyncError(f"cannot share the memory of {storage.device}: {error}") from None
    allocation = SharedAllocation(identity(storage.device), handle, storage.nbytes(), offset)
    key = os.getpid(), allocation
    _shared_here.setdefault(key, []).append(storage)
    try:
        yield allocation
    finally:
        _shared_here[key].pop()
        if not _shared_here[key]:
            del _shared_here[key]
        release()


def open_shared(allocation: SharedAllocation, readers: Collection[torch.device]) -> torch.Tensor:
    """The bytes behind a handle, for copies to the accelerators `readers`.

    They are opened as memory of the reader's own device. torch copies on the device of the source, so each reader
    would otherwise hold a context on every holder's device, from which it may not be allowed to write.
    """
    if own := _shared_here.get((os.getpid(), allocation)):
        storage = own[0]
    else:
        home = shareable()[allocation.device]
        on = next(iter(readers)) if len(readers) == 1 else home
        try:
            storage = DRIVERS[on.type].open(allocation.handle, allocation.offset, allocation.nbytes, on)
        except RuntimeError as error:
            raise SyncError(f"cannot open the memory of {home} on {on}: {error}") from None
    with torch.inference_mode(False):
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
