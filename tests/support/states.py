"""States in which every element has a value of its own, in sizes that do not divide."""

import zlib

import torch

from shardwise import Shard

SHAPES = {
    "embed": (37, 12),
    "q": (10, 7),
    "k": (5, 7),
    "norm": (7,),
    "short": (1, 3),
    "cube": (3, 5, 4),
    "scalar": (),
    "nothing": (0, 4),
    "large": (301, 517),
}


def full(name, version=0, dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + version)
    return torch.randn(shapes[name], generator=generator).to(dtype)


def _cut(shape, dim, rank, ranks):
    offset, size = [0] * len(shape), list(shape)
    if shape:
        dim %= len(shape)
        chunk = -(-shape[dim] // ranks)
        offset[dim] = min(rank * chunk, shape[dim])
        size[dim] = min(chunk, shape[dim] - offset[dim])
    return offset, size


def make(layout, rank=0, ranks=1, dtype=torch.float32, shapes=SHAPES, on=None):
    """Zeros, as a dict from name to a list of `Shard`s."""
    state = {}
    for name, shape in shapes.items():
        if layout == "whole":
            cuts = [_cut(shape, 0, 0, 1)]
        elif layout == "interleaved" and shape:
            cuts = [_cut(shape, 0, part, 3 * ranks) for part in range(rank, 3 * ranks, ranks)]
        else:
            cuts = [_cut(shape, -1 if layout == "columns" else 0, rank, ranks)]
        state[name] = [Shard(torch.zeros(size, dtype=dtype, device=on), shape, offset) for offset, size in cuts]
    if layout == "fused":  # q and k are views of one padded matrix, which is stored transposed
        q, k = state["q"][0], state["k"][0]
        fused = torch.zeros(7, len(q.tensor) + len(k.tensor) + 2, dtype=dtype, device=on).t()
        state["q"] = [Shard(fused[: len(q.tensor)], q.shape, q.offset)]
        state["k"] = [Shard(fused[len(q.tensor) : -2], k.shape, k.offset)]
    return state


def _with_expected(state, version, dtype):
    shapes = {name: tuple(shards[0].shape) for name, shards in state.items()}
    for name, shards in state.items():
        whole = full(name, version, dtype, shapes)
        for shard in shards:
            box = tuple(
                slice(start, start + size) for start, size in zip(shard.offset, shard.tensor.shape, strict=True)
            )
            yield name, shard.tensor, whole[box]


def fill(state, version):
    for _, tensor, expected in _with_expected(state, version, torch.float32):
        tensor.copy_(expected)
    return state


def wrong_names(state, version, through=torch.float32):
    """The tensors that are not those of `version`, after it has passed through that dtype."""
    return [
        name
        for name, tensor, expected in _with_expected(state, version, through)
        if not torch.equal(tensor.cpu(), expected.to(tensor.dtype))
    ]


def elements(state):
    return sum(shard.tensor.numel() for shards in state.values() for shard in shards)
