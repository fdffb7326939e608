"""Many copies between tensors, prepared once and then run with as few calls as possible."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import pairwise, starmap
from operator import setitem

import torch

from shardwise import device
from shardwise.transport import host

Pair = tuple[torch.Tensor, torch.Tensor]  # target, source
_Lists = dict[object, tuple[list[torch.Tensor], list[torch.Tensor]]]

_SMALL_ELEMENTS = 32768  # below this torch copies on one thread anyway


class CopyList:
    """Copies and casts each source into its target. On an accelerator they are only queued."""

    def __init__(self, pairs: Iterable[Pair], most_bytes: int | None = None) -> None:
        self._pairs = list(_merge_runs(pairs, most_bytes))  # also keeps alive what the assignments point at
        self.devices = device.accelerators(tensor for pair in self._pairs for tensor in pair)
        self._kernels: _Lists = defaultdict(lambda: ([], []))
        small: _Lists = defaultdict(lambda: ([], []))
        for target, source in self._pairs:
            if target.is_cpu and source.is_cpu and target.dtype == source.dtype and target.numel() < _SMALL_ELEMENTS:
                targets, sources = small[target.dtype, target.shape, target.stride(), source.stride()]
            else:
                # An accelerator fuses a list into one kernel only if all its members are alike.
                dense = target.is_contiguous() and source.is_contiguous()
                targets, sources = self._kernels[target.device, target.dtype, source.device, source.dtype, dense]
            targets.append(target)
            sources.append(source)
        self._assignments = [each for lists in small.values() for each in host.assignments(*lists)]

    def __len__(self) -> int:
        return len(self._pairs)

    def run(self) -> None:
        with torch.inference_mode():
            for targets, sources in self._kernels.values():
                torch._foreach_copy_(targets, sources, non_blocking=True)
        deque(starmap(setitem, self._assignments), maxlen=0)

    def run_and_wait(self) -> None:
        self.run()
        device.finish_copies(self.devices)


def _merge_runs(pairs: Iterable[Pair], most_bytes: int | None) -> Iterator[Pair]:
    """Join equally shaped, evenly spaced copies, such as those of stacked experts, into one strided copy."""
    alike: dict[object, list[Pair]] = defaultdict(list)
    for target, source in pairs:
        if target.numel():
            alike[_geometry(target), _geometry(source)].append((target, source))
    for group in alike.values():
        if len(group) == 1:
            yield group[0]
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
