"""Many copies between tensors, prepared once and then run with as few calls as possible."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import pairwise, starmap
from operator import setitem

import torch

from shardwise.weights import device
from shardwise.weights.adapters.describe import cut
from shardwise.weights.device import boxes
from shardwise.weights.device.boxes import Pair
from shardwise.weights.layout import Box
from shardwise.weights.transport import host

_Lists = dict[object, tuple[list[torch.Tensor], list[torch.Tensor]]]

_SMALL_ELEMENTS = 32768  # below this torch copies on one thread anyway
_MOST_TEMPORARY_BYTES = 32 << 20
_MANY = 256  # copies, from which joining them saves more calls than it costs


class CopyList:
    """Copies and casts each source into its target. On an accelerator they are only queued.

    Between devices torch passes a copy through temporaries, to cast it and to make it contiguous.
    `most_bytes` limits each of those, and what is joined into one copy.
    """

    def __init__(self, pairs: Iterable[Pair], most_bytes: int | None = None) -> None:
        most_temporary = min(most_bytes or _MOST_TEMPORARY_BYTES, _MOST_TEMPORARY_BYTES)
        merged = _merge_runs(pairs, most_bytes)
        # This also keeps alive what the assignments and the launches point at.
        self._pairs = [part for pair in merged for part in _within_temporaries(pair, most_temporary)]
        self.devices = device.accelerators(tensor for pair in self._pairs for tensor in pair)
        self._kernels: _Lists = defaultdict(lambda: ([], []))
        small: _Lists = defaultdict(lambda: ([], []))
        self._launches, strided = boxes.fuse([pair for pair in self._pairs if not _is_dense(pair)])
        for target, source in (*filter(_is_dense, self._pairs), *strided):
            if target.is_cpu and source.is_cpu and target.dtype == source.dtype and target.numel() < _SMALL_ELEMENTS:
                targets, sources = small[target.dtype, target.shape, target.stride(), source.stride()]
            else:
                # An accelerator fuses a list into one kernel only if all its members are alike, strides included.
                dense = _is_dense((target, source))
                targets, sources = self._kernels[target.device, target.dtype, source.device, source.dtype, dense]
                if dense:
                    target, source = target.view(-1), source.view(-1)
            targets.append(target)
            sources.append(source)
        self._assignments = [each for lists in small.values() for each in host.assignments(*lists)]

    def __len__(self) -> int:
        return len(self._pairs)

    def run(self) -> None:
        with torch.inference_mode():
            for targets, sources in self._kernels.values():
                torch._foreach_copy_(targets, sources, non_blocking=True)
        for launch in self._launches:
            launch.run()
        deque(starmap(setitem, self._assignments), maxlen=0)

    def run_and_wait(self) -> None:
        self.run()
        device.finish_copies(self.devices)


def _is_dense(pair: Pair) -> bool:
    return pair[0].is_contiguous() and pair[1].is_contiguous()


def _within_temporaries(pair: Pair, most_bytes: int) -> Iterator[Pair]:
    """The copy in parts, if torch would pass it through a larger temporary."""
    target, source = pair
    if target.device == source.device or (target.dtype == source.dtype and _is_dense(pair)):
        yield pair
        return
    for box in Box.whole(target.shape).split(max(1, most_bytes // max(target.itemsize, source.itemsize))):
        yield cut(target, box), cut(source, box)


def _merge_runs(pairs: Iterable[Pair], most_bytes: int | None) -> Iterator[Pair]:
    """Join equally shaped, evenly spaced copies, such as those of stacked experts, into one strided copy."""
    alike: dict[object, list[Pair]] = defaultdict(list)
    for target, source in pairs:
        if target.numel():
            alike[_geometry(target), _geometry(source)].append((target, source))
    for group in alike.values():
        target, source = group[0]
        # An accelerator fuses dense copies by itself, and between devices a strided one would need a temporary.
        if len(group) == 1 or (_is_dense(group[0]) and not (target.is_cpu and source.is_cpu) and len(group) < _MANY):
            yield from group
            continue
        group.sort(key=lambda pair: pair[0].storage_offset())
        gaps = [_gap(before, after) for before, after in pairwise(group)]
        longest = most_bytes // max(tensor.nbytes for tensor in group[0]) if most_bytes else len(group)
        for start, stop in host.even_runs(gaps, longest):
            (target, source), gap = group[start], gaps[start] if stop - start > 1 else None
            yield (
                (_repeated(target, stop - start, gap[0]), _repeated(source, stop - start, gap[1]))
                if gap
                else group[start]
            )


def _geometry(tensor: torch.Tensor) -> object:
    return tensor.untyped_storage()._cdata, tensor.dtype, tensor.shape, tensor.stride()


def _gap(before: Pair, after: Pair) -> list[int] | None:
    gap = [int(second.storage_offset() - first.storage_offset()) for first, second in zip(before, after, strict=True)]
    return gap if min(gap) > 0 else None


def _repeated(first: torch.Tensor, count: int, gap: int) -> torch.Tensor:
    return first.as_strided((count, *first.shape), (gap, *first.stride()))
