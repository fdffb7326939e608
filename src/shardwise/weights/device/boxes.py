"""Many strided copies within one GPU, in one launch. torch fuses only dense ones, and launches the others singly."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from shardwise.weights.device import shortcuts
from shardwise.weights.layout import Box

Pair = tuple[torch.Tensor, torch.Tensor]  # target, source

_FEWEST_BOXES = 8  # fewer are not worth compiling a kernel
_ELEMENTS_A_PROGRAM = 1 << 17
_ELEMENTS_A_PASS = 4096
_VECTOR, _VECTOR_ALIGNMENT = 8, 16  # elements, and bytes
_DIMENSIONS = 3
_CASTS = (torch.float32, torch.bfloat16, torch.float16)
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Dimension(NamedTuple):
    size: int
    target_stride: int
    source_stride: int


class _Variant(NamedTuple):
    """What one compiled kernel handles."""

    device: torch.device
    target: torch.dtype
    source: torch.dtype
    vector: int


class BoxCopy:
    """One launch. It holds addresses, so it is valid while the tensors stay where they are."""

    def __init__(self, variant: _Variant, pairs: Sequence[Pair]) -> None:
        self._variant = variant
        rows = [row for pair in pairs for row in _table_rows(pair, variant.vector)]
        self._table = torch.tensor(rows, dtype=torch.int64, device=variant.device)
        self._likes = [torch.empty(1, dtype=dtype, device=variant.device) for dtype in (variant.target, variant.source)]

    def run(self) -> None:
        """Queue the copies on this thread's stream."""
        from shardwise.weights.device.triton_programs import copy_boxes  # Triton comes only with torch's CUDA builds

        vector = self._variant.vector
        with torch.accelerator.device_index(self._variant.device.index):
            copy_boxes[(len(self._table),)](self._table, *self._likes, vector, _ELEMENTS_A_PASS // vector)


def has_kernel(device: torch.device) -> bool:
    return device.type == "cuda"


def fuse(pairs: Sequence[Pair]) -> tuple[list[BoxCopy], list[Pair]]:
    """The launches for those of the copies that the kernel takes, and the other copies."""
    alike: dict[_Variant | None, list[Pair]] = defaultdict(list)
    for pair in pairs:
        alike[_variant_for(pair)].append(pair)
    launches, others = [], []
    for variant, group in alike.items():
        if variant and len(group) >= _FEWEST_BOXES and _passes_trial(variant):
            launches.append(BoxCopy(variant, group))
        else:
            others += group
    return launches, others


def _variant_for(pair: Pair) -> _Variant | None:
    target, source = pair
    if target.device != source.device or not has_kernel(target.device):
        return None
    dimensions = _merged_dimensions(pair)
    *outer, inner = dimensions
    if len(dimensions) > _DIMENSIONS or (inner.target_stride, inner.source_stride) != (1, 1):
        return None
    steps = [inner.size, *(each.target_stride for each in outer), *(each.source_stride for each in outer)]
    aligned = all(step % _VECTOR == 0 for step in steps) and all(
        tensor.itemsize > 1 and tensor.data_ptr() % _VECTOR_ALIGNMENT == 0 for tensor in pair
    )
    vector = _VECTOR if aligned else 1
    if target.dtype == source.dtype and target.itemsize in _BITS:
        return _Variant(target.device, _BITS[target.itemsize], _BITS[target.itemsize], vector)
    if target.dtype in _CASTS and source.dtype in _CASTS:
        return _Variant(target.device, target.dtype, source.dtype, vector)
    return None


def _merged_dimensions(pair: Pair) -> list[_Dimension]:
    """At least three, with neighbours joined where both tensors allow it."""
    target, source = pair
    merged: list[_Dimension] = []
    for each in map(_Dimension, target.shape, target.stride(), source.stride()):
        if each.size == 1:
            continue
        if merged and merged[-1][1:] == (each.size * each.target_stride, each.size * each.source_stride):
            each = each._replace(size=merged.pop().size * each.size)
        merged.append(each)
    return [_Dimension(1, 0, 0)] * (_DIMENSIONS - len(merged)) + merged


def _table_rows(pair: Pair, vector: int) -> list[list[int]]:
    """The copy in parts of about equal size, as the kernel reads them."""
    target, source = pair
    sizes, target_strides, source_strides = zip(*_merged_dimensions(pair), strict=True)
    strides = [stride // vector for stride in (*target_strides[:2], *source_strides[:2])]
    return [
        [
            target.data_ptr() + part.start(target_strides) * target.itemsize,
            source.data_ptr() + part.start(source_strides) * source.itemsize,
            part.numel // vector,
            part.size[1],
            part.size[2] // vector,
            *strides,
        ]
        for part in Box.whole(sizes).split(_ELEMENTS_A_PROGRAM)
    ]


@cache
def _passes_trial(variant: _Variant) -> bool:
    """Whether the kernel compiles here, and gives what torch's own copy does."""
    values = torch.linspace(-100, 100, 3 * 40 * 64, device=variant.device).view(3, 40, 64)
    source = values.to(variant.source)[:, :37, 8:56]
    expected = torch.zeros(3, 38, 56, dtype=variant.target, device=variant.device)
    found = expected.clone()
    expected[:, 1:, :48] = source

    def with_the_kernel() -> list[torch.Tensor]:
        BoxCopy(variant, [(found[:, 1:, :48], source)]).run()
        return [found]

    return shortcuts.passes("the kernel that joins strided copies", with_the_kernel, lambda: [expected], tolerance=0)
