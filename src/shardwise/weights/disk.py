"""Tensors that rest in a file. They are mapped, and whoever touches one hands its pages back with `release`."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path

import torch

from shardwise.base.sizes import format_bytes
from shardwise.errors import InputError, RunError
from shardwise.weights.layout import Box

_mappings: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()  # by address
_ALIGNMENT = 64
_FAULT_AROUND = 2 << 20  # the kernel maps neighbours of a touched page too


def _allocate(nbytes: int, folder: Path) -> mmap.mmap:
    """Zeroed bytes in a file with no name, which therefore cannot outlive the process."""
    nbytes = max(nbytes, 1)
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, nbytes)  # or a full disk would be a SIGBUS later
            mapping = mmap.mmap(file.fileno(), nbytes)
    except OSError as error:
        raise RunError(f"cannot offload {format_bytes(nbytes)} to {folder}: {error.strerror}") from None
    _mappings[torch.frombuffer(mapping, dtype=torch.uint8).data_ptr()] = mapping
    return mapping


def allocate(nbytes: int, folder: Path) -> torch.Tensor:
    return torch.frombuffer(_allocate(nbytes, folder), dtype=torch.uint8)


def require_moving_storages(purpose: str) -> None:
    """Refuse a torch that cannot put other memory under a tensor and all its views."""
    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        raise InputError(f"{purpose} needs torch 2.13 or later, and this is torch {torch.__version__}")


def adopt(tensors: Iterable[torch.Tensor], folder: Path) -> torch.Tensor:
    """Put a new file under these host tensors, which become zeros. Returns all its bytes."""
    require_moving_storages("offloading to disk")
    storages = list({t.untyped_storage()._cdata: t.untyped_storage() for t in tensors if t.numel()}.values())
    *offsets, nbytes = accumulate((-(-each.nbytes() // _ALIGNMENT) * _ALIGNMENT for each in storages), initial=0)
    mapping = _allocate(nbytes, folder)
    for storage, offset in zip(storages, offsets, strict=True):
        block = torch.frombuffer(mapping, dtype=torch.uint8, count=storage.nbytes(), offset=offset)
        storage._swap_data_ptr_(block.untyped_storage())  # type: ignore[attr-defined]
    return torch.frombuffer(mapping, dtype=torch.uint8)


def holds(tensor: torch.Tensor) -> bool:
    return _find(tensor) is not None


def release(tensor: torch.Tensor) -> None:
    """Drop the pages from this process; their contents stay. Does nothing to a tensor that is not on disk."""
    if found := _find(tensor):
        mapping, start = found
        span = Box.whole(tensor.shape).span(tensor.stride())
        first = start // _FAULT_AROUND * _FAULT_AROUND
        last = -(-(start + span * tensor.element_size()) // _FAULT_AROUND) * _FAULT_AROUND
        mapping.madvise(mmap.MADV_DONTNEED, first, last - first)


def _find(tensor: torch.Tensor) -> tuple[mmap.mmap, int] | None:
    if _mappings and tensor.is_cpu and tensor.numel():
        for address, mapping in list(_mappings.items()):
            if 0 <= (start := tensor.data_ptr() - address) < len(mapping):
                return mapping, start
    return None
