"""Shared memory with no name: the kernel frees it when the last process that maps it ends, however it ends."""

import mmap
import os
import warnings
import weakref
from collections.abc import Iterable, Sequence

import torch

from shardwise import device
from shardwise.errors import SyncError
from shardwise.layout import Holding

_ALIGNMENT = 64


class Arena(mmap.mmap):
    """It lives as long as any tensor in it."""

    address: int
    descriptor: int  # for readers; it cannot be mapped for writing, so a reader's bug cannot reach the trainer

    def bytes(self, offset: int = 0, count: int = -1) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.frombuffer(self, dtype=torch.uint8, count=count, offset=offset)

    def contains(self, address: int) -> bool:
        return 0 <= address - self.address < len(self)


_arenas: weakref.WeakValueDictionary[int, Arena] = weakref.WeakValueDictionary()


def allocate(blocks: Sequence[tuple[tuple[int, ...], int]]) -> tuple[Arena, list[int]]:
    """An arena for blocks, each a kind and a size, and their offsets. Pages are taken only as they are written.

    Blocks of one kind lie side by side, so that their copies merge.
    """
    offsets, nbytes = [0] * len(blocks), 0
    for position in sorted(range(len(blocks)), key=blocks.__getitem__):
        offsets[position] = nbytes
        nbytes += -(-blocks[position][1] // _ALIGNMENT) * _ALIGNMENT
    nbytes = max(nbytes, _ALIGNMENT)
    writable = os.memfd_create("shardwise")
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
    return arena, offsets


def allocate_slots(pieces: Holding, slots: int) -> tuple[Arena, list[list[torch.Tensor]]]:
    """An arena, and for each slot a contiguous tensor in it for each piece."""
    arena, offsets = allocate([((slot, *piece.box.size), piece.nbytes) for slot in range(slots) for piece in pieces])
    memory = arena.bytes()
    views = [
        memory[offset : offset + piece.nbytes].view(device.dtype_named(piece.dtype)).view(piece.box.size)
        for piece, offset in zip(list(pieces) * slots, offsets, strict=True)
    ]
    return arena, [views[slot * len(pieces) : (slot + 1) * len(pieces)] for slot in range(slots)]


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
        arena, offsets = allocate([(tuple(tensor.shape), tensor.untyped_storage().nbytes()) for tensor in outside])
        used[arena.address] = arena
        for tensor, offset in zip(outside, offsets, strict=True):
            storage = tensor.untyped_storage()
            block = arena.bytes(offset, storage.nbytes()).untyped_storage()
            block.copy_(storage)
            storage._swap_data_ptr_(block)  # type: ignore[attr-defined]
        device.return_freed_memory()
    return list(used.values())


def map_read_only(descriptor: int) -> torch.Tensor:
    """The bytes of another process's arena. Closes the descriptor."""
    try:
        arena = Arena(descriptor, 0, prot=mmap.PROT_READ)
    finally:
        os.close(descriptor)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the buffer is not writable
        return arena.bytes()
