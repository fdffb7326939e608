"""A reader's in-place tensors in batches, with a checksum of what each batch is known to hold.

A reader may hold only part of a tile, so the writer cannot give it a checksum of its memory. It takes its own once
checked tiles have been written. A delta is applied only to memory that still has that checksum, and the memory must
then have the one that was foreseen on a copy.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

import torch
import xxhash
from msgspec.structs import replace

from shardwise.weights import device
from shardwise.weights.adapters.describe import Description
from shardwise.weights.layout import Piece
from shardwise.weights.sync.bucket.downloads import Downloads
from shardwise.weights.transport import sums
from shardwise.weights.transport.changes import Changes, Edit, bits_of
from shardwise.weights.transport.host import host_array
from shardwise.weights.transport.packing import Packed

_HOST_BATCH_BYTES = 2 << 20  # stays in cache between its copy and its checksum
_DEVICE_BATCH_BYTES = 64 << 20  # each batch costs a dozen launches
_LEAST_BATCH_BYTES = 1 << 10  # a budget that gives less is refused by any but the tiniest tiles
_ALONE_BYTES = 128 << 10
_MOST_THREADS = 4


class _Batch(NamedTuple):
    spans: list[int]
    packed: Packed
    scratch: Callable[[], torch.Tensor]
    lane: int


class ReadyEdits(NamedTuple):
    """A delta for one batch, and the checksum that it must give."""

    batch: int
    edits: list[Edit]
    digest: int


class ProvedMemory:
    """The tensors are cut into spans, which are the targets of the plan. A batch is one span, or several small ones."""

    def __init__(self, description: Description, budget: int, downloads: Downloads) -> None:
        self._downloads = downloads
        plain = description.plain_positions()
        places = {description.views[position].device for position in plain}
        on_host = places <= {device.HOST}
        self._lanes = min(torch.get_num_threads(), _MOST_THREADS) if on_host else 1
        buffers = self._lanes * max(len(places), 1)
        most = min(budget // buffers, _HOST_BATCH_BYTES if on_host else _DEVICE_BATCH_BYTES) // 8 * 8
        most = max(most, _LEAST_BATCH_BYTES)
        self.scratch_bytes = buffers * most

        self.pieces: list[Piece] = []
        self.views: list[torch.Tensor] = []
        for position in plain:
            piece = description.pieces[position]
            for box in piece.box.split(most // piece.itemsize):
                self.pieces.append(replace(piece, box=box))
                self.views.append(description.view(position, box))

        scratch = cache(lambda lane, on: device.byte_buffer(most, on))
        self._batches: list[_Batch] = []
        for number, spans in enumerate(_grouped(self.views, most)):
            views, lane = [self.views[span] for span in spans], number % self._lanes
            buffer = partial(scratch, lane, views[0].device)
            self._batches.append(_Batch(spans, Packed(views, views[0].dtype, buffer, views[0].device), buffer, lane))
        self.batch_of = {span: number for number, batch in enumerate(self._batches) for span in batch.spans}
        self._known: dict[int, int] = {}

    def names_in(self, batches: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(self.pieces[span].name for batch in batches for span in self._batches[batch].spans))

    def accept(self, batches: Iterable[int]) -> None:
        """Take what these hold now as right."""
        self._known.update(self._digests(batches))

    def foresee(self, number: int, changes: dict[int, tuple[Changes, torch.dtype]]) -> ReadyEdits | None:
        """Make these spans' changes ready, without writing. None if the batch is not as it was, or cannot take them."""
        batch = self._batches[number]
        batch.packed.gather()
        flat = batch.packed.flat
        if int(_digest(flat)) != self._known.get(number):
            return None
        if not changes:
            return ReadyEdits(number, [], self._known[number])
        starts = accumulate((self.views[span].numel() for span in batch.spans), initial=0)
        edits = []
        with torch.inference_mode():
            copy = batch.scratch()[: flat.nbytes].view(flat.dtype)
            bits_of(copy).copy_(bits_of(flat))
            for span, start in zip(batch.spans, starts, strict=False):
                if span in changes:
                    edit = Edit(self.views[span], *changes[span])
                    if changes[span][1] != flat.dtype and edit.old.isnan().any():  # a cast does not keep a NaN's bits
                        return None
                    places = device.upload(torch.from_numpy(changes[span][0].places), copy.device)
                    bits_of(copy)[start:].index_put_((places,), bits_of(edit.new))
                    edits.append(edit)
        return ReadyEdits(number, edits, int(_digest(copy)))

    def apply(self, ready: Sequence[ReadyEdits]) -> list[int]:
        """Write the edits. Returns the batches that do not hold what was foreseen."""
        edits = {each.batch: each.edits for each in ready}
        found = self._digests(edits, edits)
        self._known.update(found)
        return [each.batch for each in ready if found[each.batch] != each.digest]

    def _digests(self, batches: Iterable[int], edits: dict[int, list[Edit]] | None = None) -> dict[int, int]:
        """Each batch's checksum, after its edits."""

        def run_lane(numbers: list[int]) -> dict[int, int]:
            queued = []
            for number in numbers:
                for edit in edits[number] if edits else ():
                    edit.apply()
                packed = self._batches[number].packed
                packed.start_gather()  # within one device, so what follows is queued behind it
                queued.append(_digest(packed.flat))
            return dict(zip(numbers, map(int, queued), strict=True))

        by_lane = defaultdict(list)
        for number in batches:
            by_lane[self._batches[number].lane].append(number)
        if self._lanes == 1:
            return run_lane(by_lane[0])
        found = self._downloads.map(run_lane, [(numbers,) for numbers in by_lane.values()])
        return {number: digest for lane in found for number, digest in lane.items()}


def _digest(flat: torch.Tensor) -> int | torch.Tensor:
    """On an accelerator it is only queued. It is compared with no other process's, so each device uses its fastest."""
    if flat.is_cpu:
        return xxhash.xxh3_64_intdigest(host_array(flat).data)
    return sums.checksum(flat)


def _grouped(views: list[torch.Tensor], most_bytes: int) -> list[list[int]]:
    groups: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for span, view in enumerate(views):
        if view.nbytes >= _ALONE_BYTES:
            groups.append([span])
        elif view.nbytes:
            group, filled = filling.get((view.dtype, view.device), ([], most_bytes))
            if filled + view.nbytes > most_bytes:
                group, filled = [], 0
                groups.append(group)
            group.append(span)
            filling[view.dtype, view.device] = group, filled + view.nbytes
    return groups
