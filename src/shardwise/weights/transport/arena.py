"""Shared memory with no name: the kernel frees it when the last process that maps it ends, however it ends."""

import ctypes
import mmap
import os
import warnings
import weakref
from collections.abc import Iterable, Sequence

import torch

from shardwise.base.memory import nameless_file
from shardwise.errors import SyncError
from shardwise.weights import device, disk

_ALIGNMENT = 64
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000  # Linux's on x86 and Arm; Python does not name them

Block = tuple[tuple[int, ...], int]  # a kind, and a size


class Arena(device.PinnableMapping):
    """It lives as long as any tensor in it."""

    address: int
    descriptor: int  # for readers; it cannot be mapped for writing, so a reader's bug cannot reach the trainer

    def bytes(self, offset: int = 0, count: int = -1) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.frombuffer(self, dtype=torch.uint8, count=count, offset=offset)

    def contains(self, address: int) -> bool:
        return 0 <= address - self.address < len(self)


_arenas: weakref.WeakValueDictionary[int, Arena] = weakref.WeakValueDictionary()


def _make_private() -> None:
    """In a forked child, map each arena again as copy-on-write, so that its writes cannot reach the parent."""
    for arena in list(_arenas.values()):
        remap = ctypes.CDLL(None, use_errno=True).mmap
        remap.restype = ctypes.c_void_p
        remap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
        if remap(arena.address, len(arena), access, flags, arena.descriptor, 0) != arena.address:
            raise OSError(ctypes.get_errno(), "this child still shares its parent's weights, and must not write them")
    _arenas.clear()  # their descriptors no longer show what this process holds


os.register_at_fork(after_in_child=_make_private)


def lay_out(blocks: Sequence[Block]) -> tuple[list[int], int]:
    """Each block's offset, and the size of all. Blocks of one kind lie side by side, so that their copies merge."""
    offsets, nbytes = [0] * len(blocks), 0
    for position in sorted(range(len(blocks)), key=blocks.__getitem__):
        offsets[position] = nbytes
        nbytes += -(-blocks[position][1] // _ALIGNMENT) * _ALIGNMENT
    return offsets, max(nbytes, _ALIGNMENT)


def allocate(nbytes: int) -> Arena:
    """Pages are taken only as they are written."""
    try:
        writable = nameless_file("shardwise")
    except OSError as error:
        raise SyncError(f"cannot make {nbytes} bytes of shared memory: {error.strerror}") from None
    try:
        os.ftruncate(writable, nbytes)
        arena = Arena(writable, nbytes)
        arena.descriptor = os.open(f"/proc/self/fd/{writable}", os.O_RDONLY)
    except OSError as error:
        raise SyncError(f"cannot make {nbytes} bytes of shared memory: {error.strerror}") from None
    finally:
        os.close(writable)
    weakref.finalize(arena, os.close, arena.descriptor)
    arena.address = arena.bytes().data_ptr()
    _arenas[arena.address] = arena
    return arena


def adopt(tensors: Iterable[torch.Tensor]) -> list[Arena]:
    """The arenas of these tensors' host storages. One that is in none yet moves there, and its views follow."""
    hosted = {tensor.untyped_storage()._cdata: tensor for tensor in tensors if tensor.is_cpu and tensor.numel()}
    known, used, outside = list(_arenas.values()), {}, []
    for tensor in hosted.values():
        if home := next((arena for arena in known if arena.contains(tensor.data_ptr())), None):
            used[home.address] = home
        else:
            outside.append(tensor)
    if outside:
        disk.require_moving_storages("a direct push of tensors on the host")
        offsets, nbytes = lay_out([(tuple(tensor.shape), tensor.untyped_storage().nbytes()) for tensor in outside])
        arena = allocate(nbytes)
        used[arena.address] = arena
        for tensor, offset in zip(outside, offsets, strict=True):
            storage = tensor.untyped_storage()
            block = arena.bytes(offset, storage.nbytes()).untyped_storage()
            block.copy_(storage)
            storage._swap_data_ptr_(block)  # type: ignore[attr-defined]
        device.return_freed_memory()
    return list(used.values())


def map_read_only(descriptor: int) -> Arena:
    """Another process's arena. Closes the descriptor."""
    try:
        arena = Arena(descriptor, 0, prot=mmap.PROT_READ)
    except OSError as error:
        raise SyncError(f"cannot map the publisher's shared memory: {error.strerror}") from None
    finally:
        os.close(descriptor)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch says once that it is not writable
        arena.address = arena.bytes().data_ptr()
    return arena
