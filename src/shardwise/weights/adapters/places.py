"""Notice that a tensor has been given other memory.

Asking a tensor for its address follows a chain of pointers, each a cache miss that waits for the one before, which
for 20,000 tensors takes half as long as copying them. So for a large state the words of those chains are read
straight from memory, many at once, and compared with what they were.
"""

from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from shardwise.weights.device.addresses import array_at

Words = np.ndarray[Any, np.dtype[np.int64]]

MANY = 1024  # tensors, from which asking each one costs more than a sync's messages do
_AT_ONCE = 512  # tensors whose pages the processor still remembers when it comes to their storages
_WORD = 8
_MEMORY = array_at(_WORD, [2**59], "i8", [_WORD])  # entry `i` is the word at address `8 * (i + 1)`
_TENSOR_BYTES, _STORAGE_BYTES = 176, 48  # no more than torch's TensorImpl and StorageImpl have

_address = torch.Tensor.data_ptr
_local = attrgetter("_local_tensor")


class _Fields(NamedTuple):
    """Where this build of torch keeps each link of the chain, in bytes from the start of the object before it."""

    tensor: int  # in the Python object
    storage: int  # in the TensorImpl
    offset: int  # in the TensorImpl too
    data: int  # in the StorageImpl


class Places:
    """Where these tensors have their memory now. A DTensor's is that of its local tensor."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._plain = [tensor for tensor in tensors if not isinstance(tensor, DTensor)]
        self._distributed = [tensor for tensor in tensors if isinstance(tensor, DTensor)]
        self._addresses = self._ask_for_addresses()
        self._locals = list(map(_local, self._distributed))  # kept alive, as their words are read
        self._links = self._find_links() if len(tensors) >= MANY else None

    def unchanged(self) -> bool:
        if self._links is None:
            return self._ask_for_addresses() == self._addresses
        # In this order: an object is known to be alive only once the word that points to it has been found the same.
        return all(_MEMORY[entries].tobytes() == words for entries, words in self._links)

    def _ask_for_addresses(self) -> list[int]:
        return [*map(_address, self._plain), *map(_address, map(_local, self._distributed))]

    def _find_links(self) -> list[tuple[Words, bytes]] | None:
        """Entries of `_MEMORY`, with what they hold. None unless following them gives every tensor's address."""
        tensors, fields = [*self._plain, *self._locals], _find_fields()
        if fields is None or not all(_has_storage(tensor) for tensor in tensors):
            return None
        objects = np.array([id(tensor) for tensor in tensors])
        levels = [objects + fields.tensor]
        if self._distributed:
            slot = _search(id(self._distributed[0]), DTensor.__basicsize__, id(self._locals[0]))
            if slot is None:
                return None
            levels.append(np.array([id(tensor) for tensor in self._distributed]) + slot)
        levels = [np.sort(np.concatenate(levels))]

        implementations = _read(objects + fields.tensor)
        storages = _read(implementations + fields.storage)
        offsets = _read(implementations + fields.offset) * [tensor.itemsize for tensor in tensors]
        expected = np.array(self._addresses)  # 0 for a tensor with no elements
        if np.any((_read(storages + fields.data) + offsets != expected) & (expected != 0)):
            return None
        for some in np.array_split(implementations.argsort(), -(-len(tensors) // _AT_ONCE)):
            levels.append(np.add.outer(implementations[some], [fields.storage, fields.offset]).ravel())
            levels.append(storages[some] + fields.data)
        return [(_entries(addresses), _read(addresses).tobytes()) for addresses in levels]


@cache
def _find_fields() -> _Fields | None:
    """Search a tensor whose values are known. Its storage does not own its bytes, so their address occurs once."""
    probe = torch.frombuffer(bytearray(4096), dtype=torch.uint8)[1237:]
    storage = probe.untyped_storage()
    found = [
        _search(id(probe), torch.Tensor.__basicsize__, probe._cdata),
        _search(probe._cdata, _TENSOR_BYTES, storage._cdata),
        _search(probe._cdata, _TENSOR_BYTES, int(probe.storage_offset())),
        _search(storage._cdata, _STORAGE_BYTES, storage.data_ptr()),
    ]
    return None if None in found else _Fields._make(found)


def _has_storage(tensor: torch.Tensor) -> bool:
    """Whether it has one of its own, as a subclass that wraps other tensors does not."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and torch._C._has_storage(tensor)


def _search(start: int, nbytes: int, value: int) -> int | None:
    """How far from `start` the first word with that value lies."""
    words = _read(start + np.arange(0, nbytes, _WORD)).tolist()
    return _WORD * words.index(value) if value in words else None


def _entries(addresses: Words) -> Words:
    return addresses // _WORD - 1


def _read(addresses: Words) -> Words:
    return _MEMORY[_entries(addresses)]
