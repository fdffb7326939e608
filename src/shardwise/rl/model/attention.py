"""Causal attention over a packed row, in memory that grows with the tokens and not with their square.

Each run of the row attends to its own line: the tokens that it shares, then its own.
"""

from collections.abc import Iterator
from functools import cache, cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.packing import Indices, Line, Row, pack
from shardwise.weights import device
from shardwise.weights.device import kernels, shortcuts

_BLOCK_QUERIES = 192  # short runs go through the kernel together, up to this many tokens
_LARGEST_MASK = 1 << 18


class _Block(NamedTuple):
    queries: int
    keys: Indices
    visible: Tensor | None  # None if the block is a single run, which needs no mask


class RowAttention:
    """Made for one row, and used by every layer. Tensors are [1, heads, tokens, width]."""

    def __init__(self, row: Row, on: torch.device) -> None:
        self._on = on
        self._runs = [(row.paths[run.line], run.shared) for run in row.runs]
        self._masks: dict[tuple[int, torch.dtype], Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Returns [1, tokens, heads, width]."""
        width = value.shape[-1]
        if width < query.shape[-1]:  # the kernels that save memory need equal widths
            value = pad(value, (0, query.shape[-1] - width))
        has_kernel = uses_kernel(self._on, query.dtype, query.shape[1], key.shape[1], query.shape[3])
        attend = self.in_one_call if has_kernel else self.in_blocks
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        return attend(query, key, value, scale)[None, ..., :width]

    def in_one_call(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """By torch's variable-length kernel, which needs a copy of the shared keys and values for each run."""
        keys, bounds, longest = self._variable_lengths
        if keys is not None:
            key, value = key.index_select(0, keys), value.index_select(0, keys)
        return kernels.varlen_attention(query, key, value, bounds, longest, scale)

    def in_blocks(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """The plain path. All tensors are [tokens, heads, width]."""
        blocks, keys = self._blocks
        if not query.is_cpu:  # elsewhere, shared heads would get the kernel that holds the whole square
            key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        sizes = [len(block.keys) for block in blocks]
        parts = zip(
            query.split([block.queries for block in blocks]),
            *(each.index_select(0, keys).split(sizes) for each in (key, value)),
            strict=True,
        )
        outputs = []
        for at, (block, (q, k, v)) in enumerate(zip(blocks, parts, strict=True)):
            mask = self._mask(at, block.visible, query.dtype) if block.visible is not None else None
            if mask is None:  # queries for the shared tokens make it square; their outputs are dropped
                q = pad(q, (0, 0, 0, 0, len(k) - len(q), 0))
            q, k, v = (each.transpose(0, 1)[None] for each in (q, k, v))
            output = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
            outputs.append(output[0].transpose(0, 1)[-block.queries :])
        return torch.cat(outputs)

    def _mask(self, at: int, visible: Tensor, dtype: torch.dtype) -> Tensor:
        """As numbers, or every layer would keep a converted copy."""
        if (at, dtype) not in self._masks:
            self._masks[at, dtype] = device.upload(torch.where(visible, 0.0, -torch.inf).to(dtype), self._on)
        return self._masks[at, dtype]

    @cached_property
    def _variable_lengths(self) -> tuple[Tensor | None, tuple[Tensor, Tensor], list[int]]:
        """Where the runs' keys are, if any are shared; then for queries and keys, the runs' bounds and the longest."""
        lengths = [[len(path) - shared for path, shared in self._runs], [len(path) for path, _ in self._runs]]
        of_queries, of_keys = (self._upload(np.array([0, *accumulate(each)], np.int32)) for each in lengths)
        keys = None
        if any(shared for _, shared in self._runs):
            keys = self._upload(np.concatenate([path for path, _ in self._runs]))
        return keys, (of_queries, of_keys), list(map(max, lengths))

    @cached_property
    def _blocks(self) -> tuple[list[_Block], Tensor]:
        blocks = list(map(_block_of, self._neighbours()))
        return blocks, self._upload(np.concatenate([block.keys for block in blocks]))

    def _upload(self, array: NDArray[np.integer]) -> Tensor:
        return device.upload(torch.from_numpy(array), self._on)

    def _neighbours(self) -> Iterator[list[tuple[Indices, int]]]:
        runs: list[tuple[Indices, int]] = []
        queries = 0
        for path, shared in self._runs:
            queries += len(path) - shared
            if runs and (queries > _BLOCK_QUERIES or queries * (queries + runs[0][1]) > _LARGEST_MASK):
                yield runs
                runs, queries = [], len(path) - shared
            runs.append((path, shared))
        yield runs


@cache
def uses_kernel(on: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int) -> bool:
    """Whether torch's variable-length kernel takes such heads, and passes a trial. The packing trial asks first."""
    if not kernels.has_varlen_attention(on, dtype, width):
        return False
    shared = (1,) * 40
    row = pack([Line((), as_ids(tokens)) for tokens in (shared + (2,) * 150, shared + (3,) * 30, (4,) * 9)])

    def output_and_gradients(*, kernel: bool) -> list[Tensor]:
        attention = RowAttention(row, on)
        shapes = [(len(row.tokens), count, width) for count in (heads, key_heads, key_heads, heads)]
        with torch.inference_mode(False), torch.enable_grad():
            *inputs, of_output = shortcuts.random_tensors(shapes, on, dtype)
            query, key, value = ((each if kernel else each.float()).requires_grad_() for each in inputs)
            output = (attention.in_one_call if kernel else attention.in_blocks)(query, key, value, 1.5 * width**-0.5)
            return [output, *torch.autograd.grad(output, (query, key, value), of_output.to(output.dtype))]

    fast, plain = partial(output_and_gradients, kernel=True), partial(output_and_gradients, kernel=False)
    return shortcuts.passes("the attention kernel for packed rows", fast, plain, shortcuts.rounding(dtype))


def _block_of(runs: list[tuple[Indices, int]]) -> _Block:
    queries = sum(len(path) - shared for path, shared in runs)
    path, shared = runs[0]
    if len(runs) == 1 and (not shared or queries * len(path) > _LARGEST_MASK):
        return _Block(queries, path, None)
    keys = np.unique(np.concatenate([path for path, _ in runs]))
    visible = np.concatenate([np.isin(keys, path) & (keys <= path[shared:, None]) for path, shared in runs])
    return _Block(queries, keys, torch.from_numpy(visible))
