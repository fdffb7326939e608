"""A flat range of a parameter, as ZeRO and Megatron's distributed optimizer hold it, as boxes."""

from collections.abc import Iterator, Sequence
from math import prod

import torch

from shardwise.errors import LayoutError
from shardwise.weights.adapters.shard import Shard
from shardwise.weights.layout import Box


def flat_shards(
    flat: torch.Tensor, shape: Sequence[int], start: int, within: tuple[Sequence[int], Sequence[int]] | None = None
) -> list[Shard]:
    """Views of `flat`, which holds elements `start` onwards of a tensor of `shape`, in row-major order.

    If the parameter that was flattened is itself a box of that tensor, `within` is its offset and size.
    """
    parameter = Box(*map(tuple, within)) if within else Box.whole(shape)
    if flat.ndim != 1 or not 0 <= start <= start + len(flat) <= parameter.numel:
        raise LayoutError(f"{tuple(flat.shape)} elements from {start} on are not a flat range of {parameter.size}")
    if not len(flat):
        return []
    boxes = list(_boxes(parameter, 0, start, start + len(flat)))
    parts = flat.detach().split([box.numel for box in boxes])
    return [Shard(part.view(box.size), shape, box.offset) for part, box in zip(parts, boxes, strict=True)]


def _boxes(box: Box, dim: int, start: int, stop: int) -> Iterator[Box]:
    """Elements `start` to `stop` of a box that is one element thick before `dim`."""
    if (start, stop) == (0, box.numel):
        yield box
        return
    row, origin = prod(box.size[dim + 1 :]), box.offset[dim]
    while start < stop:
        index, inside = divmod(start, row)
        if rows := 0 if inside else (stop - start) // row:
            yield box.with_range(dim, origin + index, origin + index + rows)
            start += rows * row
        else:
            count = min(row - inside, stop - start)
            yield from _boxes(box.with_range(dim, origin + index, origin + index + 1), dim + 1, inside, inside + count)
            start += count
