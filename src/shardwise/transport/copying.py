"""Many copies between tensors, prepared once and then run with as few calls as possible."""

import ctypes
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import pairwise, repeat
from operator import setitem
from typing import Any

import numpy as np
import torch

from shardwise import device

Pair = tuple[torch.Tensor, torch.Tensor]  # target, source

# Below this, torch's cost per call is a large part of a host copy, and it uses one thread anyway.
_SMALL_ELEMENTS = 32768
# From address 1, because NumPy takes a buffer at 0 for none at all.
_ADDRESS_SPACE = memoryview((ctypes.c_char * (2**63 - 1)).from_address(1))


class CopyList:
    """Copies and casts each source into its target. On an accelerator they are only queued."""

    def __init__(self, pairs: Iterable[Pair], most_bytes: int | None = None) -> None:
        self._kernels: dict[object, tuple[list[torch.Tensor], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
        self._small_targets: list[Any] = []
        self._small_sources: list[Any] = []
        self._pairs = list(_merge_runs(pairs, most_bytes))  # also keeps alive what the arrays point at
        self.devices = device.accelerators(tensor for pair in self._pairs for tensor in pair)
        for target, source in self._pairs:
            if target.is_cpu and source.is_cpu and target.dtype == source.dtype and target.numel() < _SMALL_ELEMENTS:
                self._small_targets.append(host_array(target))
                self._small_sources.append(host_array(source))
            else:
                # An accelerator fuses a list into one kernel only if all its members are alike.
                dense = target.is_contiguous() and source.is_contiguous()
                targets, sources = self._kernels[target.device, target.dtype, source.device, source.dtype, dense]
                targets.append(target)
                sources.append(source)

    def __len__(self) -> int:
        return len(self._pairs)

    def run(self) -> None:
        with torch.inference_mode():
            for targets, sources in self._kernels.values():
                torch._foreach_copy_(targets, sources, non_blocking=True)
        deque(map(setitem, self._small_targets, repeat(...), self._small_sources), maxlen=0)

    def run_and_wait(self) -> None:
        self.run()
        device.finish_copies(self.devices)


def host_array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """The bits of a host tensor, valid while its storage stays where it is.

    Unlike `Tensor.numpy`, this takes every dtype and leaves the storage resizable.
    """
    itemsize = tensor.element_size()
    strides = [stride * itemsize for stride in tensor.stride()]
    return np.ndarray(tensor.shape, f"u{itemsize}", _ADDRESS_SPACE, tensor.data_ptr() - 1, strides)


def _merge_runs(pairs: Iterable[Pair], most_bytes: int | None) -> Iterator[Pair]:
    """Join equally shaped, evenly spaced copies, such as those of stacked experts, into one strided copy."""
    alike: dict[object, list[Pair]] = defaultdict(list)
    for target, source in pairs:
        if target.numel():
            alike[_geometry(target), _geometry(source)].append((target, source))
    for group in alike.values():
        group.sort(key=lambda pair: pair[0].storage_offset())
        offsets = [(int(target.storage_offset()), int(source.storage_offset())) for target, source in group]
        gaps = [(after[0] - before[0], after[1] - before[1]) for before, after in pairwise(offsets)]
        longest = most_bytes // max(tensor.nbytes for tensor in group[0]) if most_bytes else len(group)
        start = 0
        while start < len(group):
            stop = start + 1
            while stop < min(len(group), start + longest) and gaps[stop - 1] == gaps[start] and min(gaps[start]) > 0:
                stop += 1
            target, source = group[start]
            if stop - start > 1:
                target, source = (
                    _repeated(t, stop - start, gap) for t, gap in zip(group[start], gaps[start], strict=True)
                )
            yield target, source
            start = stop


def _geometry(tensor: torch.Tensor) -> object:
    return tensor.untyped_storage()._cdata, tensor.dtype, tensor.shape, tensor.stride()


def _repeated(first: torch.Tensor, count: int, gap: int) -> torch.Tensor:
    return first.as_strided((count, *first.shape), (gap, *first.stride()))
