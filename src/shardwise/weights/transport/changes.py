"""Find the elements whose bits differ between two versions, code them, and write them into a tensor.

A change is a place and a step: the difference of the element's bits as an integer, which wraps around. So every
dtype is alike, NaN and -0.0 are exact, and the usual change of one unit in the last place costs two bits. Only the
changes cross between a device and the host. docs/storage.md describes the bytes.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardwise.errors import SyncError
from shardwise.weights import device
from shardwise.weights.layout import Box
from shardwise.weights.transport import golomb
from shardwise.weights.transport.host import Array, host_array

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BLOCK_CHANGES = 4096  # coded together, so that the temporaries stay under a megabyte however much has changed
_BLOCK_COUNT = struct.Struct("<H")


class Changes(NamedTuple):
    """On the host. Places count elements in row-major order, and rise."""

    places: Array  # int64
    steps: Array  # signed integers as wide as an element

    @property
    def nbytes(self) -> int:
        return int(self.places.nbytes + self.steps.nbytes)

    def within(self, start: int, stop: int) -> "Changes":
        """Those in this range of places, counted from its start."""
        first, last = self.places.searchsorted((start, stop))
        return Changes(self.places[first:last] - start, self.steps[first:last])


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as signed integers."""
    return tensor.view(_INTEGERS[tensor.itemsize])


@torch.inference_mode()
def find(old: torch.Tensor, new: torch.Tensor, most: int | None = None) -> Changes | None:
    """What turns one flat tensor into another of its dtype and device, or None if that is more than `most` changes."""
    if new.is_cpu:  # NumPy searches a mask several times faster than torch does
        old_bits, new_bits = host_array(old), host_array(new)
        differs = old_bits != new_bits
        if most is not None and np.count_nonzero(differs) > most:
            return None
        places = np.flatnonzero(differs)
        return Changes(places, (new_bits[places] - old_bits[places]).view(f"i{new.itemsize}"))
    old, new = bits_of(old), bits_of(new)
    mask = old != new
    if most is not None and int(mask.count_nonzero()) > most:
        return None
    found = mask.nonzero().view(-1)
    return Changes(found.cpu().numpy(), (new[found] - old[found]).cpu().numpy())


def encode(changes: Changes) -> bytes:
    """No changes take no bytes. Where most elements have changed, this can be longer than the elements are."""
    blocks: list[bytes] = []
    previous = -1
    for start in range(0, len(changes.places), _BLOCK_CHANGES):
        places, steps = (each[start : start + _BLOCK_CHANGES] for each in changes)
        gaps = np.diff(places, prepend=previous) - 1
        # The steps -1, 1, -2, 2 and so on become 0, 1, 2, 3. No step is 0.
        folded = ((steps << 1) ^ (steps >> (8 * steps.itemsize - 1))).view(f"u{steps.itemsize}") - 1
        blocks += _BLOCK_COUNT.pack(len(places)), golomb.encode(np.stack([gaps, folded], dtype="u8", casting="unsafe"))
        previous = places[-1]
    return b"".join(blocks)


def decode(data: bytes | bytearray | memoryview | Array, count: int, dtype: torch.dtype) -> Changes:
    """The changes to `count` elements. Whatever the bytes are, the places are in range or it is a `SyncError`."""
    rest, size = np.frombuffer(data, np.uint8), dtype.itemsize
    places, steps, previous = [np.empty(0, np.int64)], [np.empty(0, f"i{size}")], -1
    while len(rest):
        length = int.from_bytes(rest[: _BLOCK_COUNT.size].tobytes(), "little")
        if not 0 < length <= _BLOCK_CHANGES:
            raise SyncError(f"malformed delta: a block of {length} changes")
        (gaps, folded), rest = golomb.decode(rest[_BLOCK_COUNT.size :], 2, length)
        places.append(np.cumsum(gaps.view(np.int64) + 1) + previous)
        previous = int(places[-1][-1])
        if int(gaps.max()) >= count or previous >= count:
            raise SyncError(f"malformed delta: a change lies beyond the {count} elements")
        if int(folded.max()) >= 256**size - 1:
            raise SyncError("malformed delta: a step is wider than an element")
        folded = folded.astype(f"u{size}") + 1
        steps.append(((folded >> 1) ^ -(folded & 1)).view(f"i{size}"))
    return Changes(np.concatenate(places), np.concatenate(steps))


def merge(parts: Sequence[Changes]) -> Changes:
    """The effect of all the parts, whose places may be in any order and may repeat."""
    places, steps = map(np.concatenate, zip(*parts, strict=True))
    order = places.argsort(kind="stable")
    places, steps = places[order], steps[order]
    firsts = np.flatnonzero(np.diff(places, prepend=-1))
    if len(firsts) == len(places):
        return Changes(places, steps)
    return Changes(places[firsts], np.add.reduceat(steps, firsts, dtype=steps.dtype))


class Edit:
    """Changes to one tensor, made ready on its device, so that `apply` is a single scatter.

    Making it reads the old values and writes nothing, so an engine may be serving meanwhile. The tensor may be any
    strided view. If the changes are to values in a narrower `dtype`, the tensor must hold those exactly.
    """

    @torch.inference_mode()
    def __init__(self, view: torch.Tensor, changes: Changes, dtype: torch.dtype | None = None) -> None:
        offsets, span = changes.places, view.numel()
        if not view.is_contiguous():
            coordinates = np.unravel_index(offsets, view.shape)
            offsets = np.array(view.stride()) @ np.stack(coordinates)
            span = Box.whole(view.shape).span(view.stride())
        self._memory = bits_of(view).as_strided((span,), (1,))
        self._offsets = device.upload(torch.from_numpy(offsets), view.device)
        steps = device.upload(torch.from_numpy(changes.steps), view.device)
        self.old = self._memory[self._offsets].view(view.dtype)
        dtype = dtype or view.dtype
        self.new = (bits_of(self.old.to(dtype)) + steps).view(dtype).to(view.dtype)
        self._bits = bits_of(self.new)

    @property
    def nbytes(self) -> int:
        return self._offsets.nbytes + self.old.nbytes + self.new.nbytes

    @torch.inference_mode()
    def apply(self) -> None:
        """On an accelerator it is only queued. Applying it again does no harm."""
        self._memory.index_put_((self._offsets,), self._bits)
