"""The boxes that this rank holds of a DTensor."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, product
from math import prod

from torch.distributed.tensor import DTensor, Placement, placement_types

from shardwise.errors import LayoutError
from shardwise.weights.adapters.shard import Shard
from shardwise.weights.layout import Box

_Strided = placement_types._StridedShard
_Indices = list[range]  # the global indices of one local dimension, in local order


def local_shards(name: str, tensor: DTensor) -> list[Shard]:
    """Views of the local tensor, one for each box. A strided shard has several."""
    local, mesh, shape = tensor._local_tensor, tensor.device_mesh, tensor.shape
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return []
    try:
        boxes = _boxes(
            shape, local.shape, tensor.placements, tuple(coordinate), tuple(map(mesh.size, range(mesh.ndim)))
        )
    except LayoutError as error:
        raise LayoutError(f"{name}: {error}") from None
    return [Shard(local if len(boxes) == 1 else local.detach()[place.slices], shape, offset) for place, offset in boxes]


@lru_cache(maxsize=4096)  # a model has few different shapes
def _boxes(
    shape: Sequence[int],
    local_shape: Sequence[int],
    placements: Sequence[Placement],
    coordinate: Sequence[int],
    mesh_shape: Sequence[int],
) -> list[tuple[Box, list[int]]]:
    """Each box of the local tensor, and its offset in the full one."""
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in shape]
    for placement, position, ranks in zip(placements, coordinate, mesh_shape, strict=True):
        if isinstance(placement, _Strided):
            cuts[placement.dim].append((position, ranks, int(placement.split_factor)))
        elif isinstance(placement, placement_types.Shard):
            cuts[placement.dim].append((position, ranks, 1))
        elif not placement.is_replicate():
            raise LayoutError(f"placement {placement} holds no values of its own; redistribute it first")

    per_dim = []
    for length, held, dim_cuts in zip(shape, local_shape, cuts, strict=True):
        readings = (_apply(length, order) for order in (_as_fsdp_cuts(dim_cuts), dim_cuts))
        indices = next((runs for runs in readings if sum(map(len, runs)) == held), None)
        if indices is None:
            raise LayoutError(f"local shape {tuple(local_shape)} does not follow from {placements}")
        runs = indices or [range(0)]
        per_dim.append(list(zip(runs, accumulate(map(len, runs), initial=0), strict=False)))
    return [
        (
            Box(tuple(start for _, start in corner), tuple(len(run) for run, _ in corner)),
            [run.start for run, _ in corner],
        )
        for corner in product(*per_dim)
    ]


def _as_fsdp_cuts(cuts: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """FSDP2 writes "tensor parallel cuts first, then I do" as a stride. On uneven sizes the order matters."""
    for at, (position, ranks, stride) in enumerate(cuts):
        later = cuts[at + 1 :]
        if stride > 1 and stride == prod(ranks for _, ranks, _ in later) and later[-1][2] == 1:
            return [*cuts[:at], *_as_fsdp_cuts(later), (position, ranks, 1)]
    return cuts


def _apply(length: int, cuts: Sequence[tuple[int, int, int]]) -> _Indices:
    indices = [range(length)] if length else []
    for position, ranks, stride in cuts:
        indices = [run for part in range(stride) for run in _chunk(_chunk(indices, part, stride), position, ranks)]
    return indices


def _chunk(indices: _Indices, position: int, chunks: int) -> _Indices:
    """Chunk `position` of `torch.chunk`: all as long as the first, until the indices run out."""
    size = -(-sum(map(len, indices)) // chunks)
    start, kept = position * size, []
    for run in indices:
        if part := run[max(start, 0) : max(start + size, 0)]:
            kept.append(part)
        start -= len(run)
    return kept
