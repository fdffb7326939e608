"""Compute boxes of a quantised tensor from the values and scales that they touch."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.weights import device, disk
from shardwise.weights.adapters.describe import cut
from shardwise.weights.checkpoint.stored import QuantisedTensor, StoredFile, StoredPiece
from shardwise.weights.layout import Box

BYTES_AN_ELEMENT = 12  # the stored value, and in fp32 that value and its scale, with room for their indices
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BIAS = 127


class QuantisedTile(NamedTuple):
    """Fill `target` with a box of a tensor. Both have their dimensions in the order of the stored values."""

    tensor: QuantisedTensor
    box: Box
    target: Tensor


def tiles_of(
    file: StoredFile, stored: StoredPiece, box: Box, target: Tensor, most_elements: int
) -> Iterator[QuantisedTile]:
    """For a box of `stored`, counted from its corner. It may be any slice or transpose of a dequantised tensor."""
    whole, tensor = file.quantised_at(stored.start)
    shape = whole.piece.shape
    first = (stored.start - whole.start) // whole.piece.itemsize + box.start(stored.strides)
    offset = [first // stride % length for stride, length in zip(whole.strides, shape, strict=True)]
    dim_of_stride = {stride: dim for dim, stride in enumerate(whole.strides) if shape[dim] > 1}
    size, steps = [1] * len(shape), [1] * len(shape)
    for length, stride, step in zip(box.size, stored.strides, target.stride(), strict=True):
        if length > 1:
            size[dim_of_stride[stride]], steps[dim_of_stride[stride]] = length, step
    if tensor.is_mxfp4:
        for each in (offset, size, steps):
            each[1], each[2] = each[2], each[1]
    wanted, arranged = Box(tuple(offset), tuple(size)), target.as_strided(size, steps)
    for part in wanted.split(most_elements):
        yield QuantisedTile(tensor, part, cut(arranged, part.within(wanted)))


@torch.inference_mode()
def fill(tile: QuantisedTile, read: Callable[[StoredFile, Box], Tensor]) -> None:
    """`read` gives a box of a file's one tensor, on the host. The product is taken in fp32, and rounded once."""
    tensor, box, target = tile
    values = _fp4_values(tensor, box, read) if tensor.is_mxfp4 else read(tensor.values, box).float()
    values *= _scale_of_each(tensor, box, read)
    target.copy_(values)
    disk.release(target)


def _fp4_values(tensor: QuantisedTensor, box: Box, read: Callable[[StoredFile, Box], Tensor]) -> Tensor:
    """A byte holds two, the first in its low bits."""
    pairs = read(tensor.values, _blocks_touched(box, (1, 1, 2)))
    magnitudes = torch.tensor(_FP4_MAGNITUDES, dtype=torch.float32, device=device.HOST)
    by_code = torch.cat([magnitudes, -magnitudes])
    by_byte = torch.cartesian_prod(by_code, by_code).flip(1)
    values = by_byte.index_select(0, pairs.flatten().int()).view(*pairs.shape[:-1], -1)
    return values.narrow(-1, box.offset[-1] % 2, box.size[-1])


def _scale_of_each(tensor: QuantisedTensor, box: Box, read: Callable[[StoredFile, Box], Tensor]) -> Tensor:
    touched = _blocks_touched(box, tensor.block)
    scales = read(tensor.scales, touched)
    scales = (scales.float() - _EXPONENT_BIAS).exp2() if scales.dtype == torch.uint8 else scales.float()
    for dim in reversed(range(scales.ndim)):
        if tensor.block[dim] > 1 and touched.size[dim] > 1:  # otherwise it has the length already, or broadcasts
            blocks = torch.arange(box.offset[dim], box.end[dim], dtype=torch.int32, device=device.HOST)
            scales = scales.index_select(dim, blocks.floor_divide_(tensor.block[dim]).sub_(touched.offset[dim]))
    return scales


def _blocks_touched(box: Box, block: tuple[int, ...]) -> Box:
    for dim, length in enumerate(block):
        box = box.with_range(dim, box.offset[dim] // length, -(-box.end[dim] // length))
    return box
