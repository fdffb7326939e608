"""Cut reads into batches that fit a buffer, and move a batch between its tensors and that buffer."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from shardwise.base.wire import MOST_PARTS
from shardwise.weights import device
from shardwise.weights.adapters.describe import cut
from shardwise.weights.device.addresses import bytes_at
from shardwise.weights.device.boxes import Pair
from shardwise.weights.layout import Box
from shardwise.weights.transport.copying import CopyList
from shardwise.weights.transport.host import Array, host_array

_ALONE_BYTES = 128 << 10  # from here on a system call costs less than a copy into the buffer
_SHORTEST_RUN = 2 << 10  # on average; the kernel takes longer over shorter ones than packing them does
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Read(NamedTuple):
    """Fill `target` from one piece of a holder. `box` counts from the corner of that piece."""

    piece: int
    box: Box
    dtype: torch.dtype  # of the piece
    target: torch.Tensor
    name: str = ""  # for messages
    corner: tuple[int, ...] = ()  # of the piece, in the logical tensor

    def split(self, most_elements: int) -> Iterator["Read"]:
        if self.box.numel <= most_elements:
            yield self
            return
        for box in self.box.split(most_elements):
            yield self.part(box)

    def part(self, box: Box) -> "Read":
        return self._replace(box=box, target=cut(self.target, box.within(self.box)))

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
    """Tensors as one run of bytes in `dtype`: their own memory if it is such a run already, else a buffer.

    Tensors on another device than `on` are packed where they are, in the buffer that `near` gives, and cross in one
    copy.

    With `in_runs`, host tensors that lie in long enough runs stay there, for a socket to read or write in place.
    Such a batch has `runs` and `parts`, and no `flat`.
    """

    def __init__(
        self,
        views: Sequence[torch.Tensor],
        dtype: torch.dtype,
        buffer: Callable[[], torch.Tensor],
        on: torch.device = device.HOST,
        near: Callable[[torch.device], torch.Tensor] | None = None,
        *,
        in_runs: bool = False,
    ) -> None:
        sizes, home = [view.numel() for view in views], views[0].device
        count = sum(sizes)
        self._hops: list[list[Pair]] = []  # from the views towards `flat`
        self.nbytes = count * dtype.itemsize
        self.runs = _long_runs(views, dtype) if in_runs else []
        if self.runs:
            self._views = views  # the runs are only addresses
            self.parts = [bytes_at(*run) for run in self.runs]
            return
        if _one_run(views, dtype, on):
            self.flat = views[0].as_strided((count,), (1,))
            return
        self.flat = buffer()[: count * dtype.itemsize].view(dtype)
        if _one_run(views, dtype, home):
            self._hops = [[(self.flat, views[0].as_strided((count,), (1,)))]]
            return
        packed = self.flat
        if near and home not in (on, device.HOST):
            packed = near(home)[: count * dtype.itemsize].view(dtype)
        self._hops = [[(part.view(view.shape), view) for part, view in zip(packed.split(sizes), views, strict=True)]]
        if packed is not self.flat:
            self._hops.append([(self.flat, packed)])

    @cached_property
    def bits(self) -> Array:
        return host_array(self.flat)

    @cached_property
    def bytes(self) -> Array:
        return self.bits.view(np.uint8)

    def start_gather(self) -> device.Mark:
        """Queue the copies that fill `flat`. It is whole once the mark is passed."""
        return _start(self._inward)

    def start_scatter(self) -> device.Mark:
        """Queue the copies out of `flat`. It may be overwritten once the mark is passed."""
        return _start(self._outward)

    def gather(self) -> None:
        self.start_gather().wait()

    def scatter(self) -> None:
        self.start_scatter().wait()

    def unify_nans(self) -> None:
        """Two casts of one NaN may differ in their bits, so cast values are compared after this."""
        if self.flat.itemsize > 1 and not self.flat.max().isnan():  # the usual case needs no mask
            return
        with torch.inference_mode():
            self.flat.view(_INTEGERS[self.flat.element_size()]).masked_fill_(self.flat.isnan(), -1)

    def digest(self) -> int:
        return xxhash.xxh3_64_intdigest(self.bytes.data)

    @cached_property
    def _inward(self) -> list[CopyList]:
        return [CopyList(pairs) for pairs in self._hops]

    @cached_property
    def _outward(self) -> list[CopyList]:
        return [CopyList((view, part) for part, view in pairs) for pairs in reversed(self._hops)]


def gathered(batches: Sequence[Packed], buffers: int) -> Iterator[Packed]:
    """Each batch once it is whole. They take turns in that many buffers, so the others are being filled meanwhile."""
    marks = deque(batch.start_gather() for batch in batches[: buffers - 1])
    for at, batch in enumerate(batches):
        if at + buffers - 1 < len(batches):
            marks.append(batches[at + buffers - 1].start_gather())
        marks.popleft().wait()
        yield batch


def scattering(batches: Sequence[Packed], buffers: int) -> Iterator[Packed]:
    """Each batch once it may be filled. It is then scattered while the next, in another buffer, is being filled."""
    marks: deque[device.Mark] = deque()
    for batch in batches:
        if len(marks) == buffers:
            marks.popleft().wait()
        yield batch
        marks.append(batch.start_scatter())
    for mark in marks:
        mark.wait()


def _start(hops: list[CopyList]) -> device.Mark:
    for copies in hops:
        copies.run()
    return device.Mark({each for copies in hops for each in copies.devices})


def _long_runs(views: Sequence[torch.Tensor], dtype: torch.dtype) -> list[tuple[int, int]]:
    """The address and the length of each run of host memory that the views consist of. Empty if packing is better."""
    runs: list[tuple[int, int]] = []
    for view in views:
        if not (view.is_cpu and view.dtype == dtype and view.is_contiguous()):
            return []
        if runs and sum(runs[-1]) == view.data_ptr():
            runs[-1] = runs[-1][0], runs[-1][1] + view.nbytes
        else:
            runs.append((view.data_ptr(), view.nbytes))
    most = min(MOST_PARTS, max(1, sum(length for _, length in runs) // _SHORTEST_RUN))
    return runs if len(runs) <= most else []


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
