"""Cut reads into batches that fit a buffer, and move a batch between its tensors and that buffer."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from shardwise import device
from shardwise.adapters.describe import cut
from shardwise.layout import Box
from shardwise.transport.copying import CopyList
from shardwise.transport.host import Array, host_array

_ALONE_BYTES = 128 << 10  # from here on a system call costs less than a copy into the buffer
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Read(NamedTuple):
    """Fill `target` from one piece of a holder. `box` counts from the corner of that piece."""

    piece: int
    box: Box
    dtype: torch.dtype  # of the piece
    target: torch.Tensor
    name: str = ""  # for messages

    def split(self, most_elements: int) -> Iterator["Read"]:
        if self.box.numel <= most_elements:
            yield self
            return
        for box in self.box.split(most_elements):
            yield self.part(box)

    def part(self, box: Box) -> "Read":
        return Read(self.piece, box, self.dtype, cut(self.target, box.within(self.box)), self.name)

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.dtype.itemsize


def batches(reads: Iterable[Read], most_bytes: int, wire: Callable[[Read], torch.dtype]) -> Iterator[list[Read]]:
    """Reads that travel together. A large one goes alone, so that contiguous memory needs no packing."""
    small: dict[object, list[Read]] = defaultdict(list)
    filled: dict[object, int] = defaultdict(int)
    for whole in sorted(reads, key=lambda read: read.box.size):  # alike ones together, so that their copies merge
        itemsize = wire(whole).itemsize
        kind = whole.dtype, whole.target.dtype
        for read in whole.split(most_bytes // itemsize):
            nbytes = read.box.numel * itemsize
            if nbytes >= _ALONE_BYTES:
                yield [read]
                continue
            if filled[kind] + nbytes > most_bytes:
                yield small.pop(kind)
                filled[kind] = 0
            small[kind].append(read)
            filled[kind] += nbytes
    yield from small.values()


class Packed:
    """Tensors as one run of bytes in `dtype`: their own memory if it is such a run already, else a buffer."""

    def __init__(
        self,
        views: Sequence[torch.Tensor],
        dtype: torch.dtype,
        buffer: Callable[[], torch.Tensor],
        on: torch.device = device.HOST,
    ) -> None:
        count = sum(view.numel() for view in views)
        if _one_run(views, dtype, on):
            self.flat, self._pairs = views[0].as_strided((count,), (1,)), []
        else:
            self.flat = buffer()[: count * dtype.itemsize].view(dtype)
            parts = self.flat.split([view.numel() for view in views])
            self._pairs = [(part.view(view.shape), view) for part, view in zip(parts, views, strict=True)]

    @cached_property
    def bits(self) -> Array:
        return host_array(self.flat)

    @cached_property
    def bytes(self) -> Array:
        return self.bits.view(np.uint8)

    def gather(self) -> None:
        if self._pairs:
            self._inward.run_and_wait()

    def scatter(self) -> None:
        if self._pairs:
            self._outward.run_and_wait()

    def unify_nans(self) -> None:
        """Two casts of one NaN may differ in their bits, so cast values are compared after this."""
        if self.flat.itemsize > 1 and not self.flat.max().isnan():  # the usual case needs no mask
            return
        with torch.inference_mode():
            self.flat.view(_INTEGERS[self.flat.element_size()]).masked_fill_(self.flat.isnan(), -1)

    def digest(self) -> int:
        return xxhash.xxh3_64_intdigest(self.bytes.data)

    @cached_property
    def _inward(self) -> CopyList:
        return CopyList(self._pairs)

    @cached_property
    def _outward(self) -> CopyList:
        return CopyList((view, part) for part, view in self._pairs)


def _one_run(views: Sequence[torch.Tensor], dtype: torch.dtype, on: torch.device) -> bool:
    storage, position = views[0].untyped_storage()._cdata, views[0].storage_offset()
    for view in views:
        if not (
            view.dtype == dtype
            and view.device == on
            and view.is_contiguous()
            and view.storage_offset() == position
            and view.untyped_storage()._cdata == storage
        ):
            return False
        position += view.numel()
    return True
