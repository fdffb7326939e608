"""Causal attention over a packed row, in memory that grows with the tokens and not with their square.

Each run of the row attends to its own line: the tokens that it shares, then its own.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention

from shardwise import device
from shardwise.data.packing import Indices, Row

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
        attend = self._in_one_call if device.has_varlen_attention(query) else self._in_blocks
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        return attend(query, key, value, scale)[None, ..., :width]

    def _in_one_call(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """With fewer queries than keys, the kernel takes them for the last ones."""
        keys, bounds, longest = self._variable_lengths
        output = varlen_attn(
            query.contiguous(),
            key.index_select(0, keys),
            value.index_select(0, keys),
            bounds[0],
            bounds[1],
            longest[0],
            longest[1],
            scale=scale,
            window_size=(-1, 0),
            enable_gqa=True,
        )
        assert isinstance(output, Tensor)
        return output

    def _in_blocks(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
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
            self._masks[at, dtype] = torch.where(visible, 0.0, -torch.inf).to(self._on, dtype)
        return self._masks[at, dtype]

    @cached_property
    def _variable_lengths(self) -> tuple[Tensor, Tensor, list[int]]:
        lengths = [[len(path) - shared for path, shared in self._runs], [len(path) for path, _ in self._runs]]
        bounds = torch.tensor([[0, *accumulate(each)] for each in lengths], dtype=torch.int32, device=self._on)
        keys = torch.from_numpy(np.concatenate([path for path, _ in self._runs])).to(self._on)
        return keys, bounds, list(map(max, lengths))

    @cached_property
    def _blocks(self) -> tuple[list[_Block], Tensor]:
        blocks = list(map(_block_of, self._neighbours()))
        return blocks, torch.from_numpy(np.concatenate([block.keys for block in blocks])).to(self._on)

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


def _block_of(runs: list[tuple[Indices, int]]) -> _Block:
    queries = sum(len(path) - shared for path, shared in runs)
    path, shared = runs[0]
    if len(runs) == 1 and (not shared or queries * len(path) > _LARGEST_MASK):
        return _Block(queries, path, None)
    keys = np.unique(np.concatenate([path for path, _ in runs]))
    visible = np.concatenate([np.isin(keys, path) & (keys <= path[shared:, None]) for path, shared in runs])
    return _Block(queries, keys, torch.from_numpy(visible))
