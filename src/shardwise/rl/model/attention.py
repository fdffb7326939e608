"""Attention over a packed row, in memory that grows with the tokens and not with their square.

Each run of the row attends to its own line: the tokens that it shares, then its own.
"""

from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from shardwise.rl.model.attention_kernel import KernelAttention
from shardwise.rl.model.attention_parts import attend_in_parts
from shardwise.rl.model.attention_rule import AttentionRule
from shardwise.rl.model.attention_tiles import TiledAttention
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

    def __init__(self, row: Row, on: torch.device, images: Sequence[range] = ()) -> None:
        """It is causal, but the tokens of each of `images` see one another. They are numbered as in the row's paths."""
        self._on, self._images = on, images
        self._runs = [(row.paths[run.line], run.shared) for run in row.runs]
        self._longest = max(len(path) for path, _ in self._runs)
        self._masks: dict[tuple[int, torch.dtype], Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """Returns [1, tokens, heads, width]."""
        width = value.shape[-1]
        if width < query.shape[-1]:  # the kernels that save memory need equal widths
            value = pad(value, (0, query.shape[-1] - width))
        heads = self._on, query.dtype, query.shape[1], key.shape[1], query.shape[3]
        kernel = rule.cap is None and uses_kernel(*heads, in_parts=not rule.is_plain or bool(self._images))
        if rule.window and rule.window >= self._longest:
            rule = rule._replace(window=None)
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        return self.by(query, key, value, rule, kernel=kernel)[None, ..., :width]

    def by(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule, *, kernel: bool) -> Tensor:
        """By torch's variable-length kernel, or on the plain path. All tensors are [tokens, heads, width]."""
        if rule.is_plain and not self._images:
            return (self._kernel.causal if kernel else self._in_blocks)(query, key, value, rule.scale)
        return attend_in_parts(self._kernel if kernel else self._tiles, query, key, value, rule)

    def _in_blocks(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """The plain path of plain causal attention."""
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
    def _kernel(self) -> KernelAttention:
        return KernelAttention(self._runs, self._images, self._on)

    @cached_property
    def _tiles(self) -> TiledAttention:
        return TiledAttention(self._runs, self._images, self._on)

    @cached_property
    def _blocks(self) -> tuple[list[_Block], Tensor]:
        blocks = list(map(_block_of, self._neighbours()))
        return blocks, device.upload(torch.from_numpy(np.concatenate([block.keys for block in blocks])), self._on)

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
def uses_kernel(
    on: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int, *, in_parts: bool = False
) -> bool:
    """Whether torch's variable-length kernel takes such heads, and passes a trial. The packing trial asks first.

    With `in_parts` the trial has sinks and an image that attends both ways, once with a window and once without.
    """
    if not kernels.has_varlen_attention(on, dtype, width):
        return False
    shared = (1,) * 40
    row = pack([Line((), as_ids(tokens)) for tokens in (shared + (2,) * 150, shared + (3,) * 30, (4,) * 9)])

    def output_and_gradients(*, kernel: bool) -> list[Tensor]:
        attention = RowAttention(row, on, [range(5, 30)] if in_parts else ())
        shapes = [(len(row.tokens), count, width) for count in (heads, heads, key_heads, key_heads)]
        with shortcuts.differentiating():
            of_output, *inputs = shortcuts.random_tensors([*shapes, (heads,)], on, dtype)
            query, key, value, sinks = inputs = [(each if kernel else each.float()).requires_grad_() for each in inputs]
            scale = 1.5 * width**-0.5
            rules = [AttentionRule(scale, window, None, sinks + 2) for window in (None, 12)]
            if not in_parts:
                rules, inputs = [AttentionRule(scale)], [query, key, value]
            outputs = [attention.by(query, key, value, rule, kernel=kernel) for rule in rules]
            return [*outputs, *torch.autograd.grad(outputs, inputs, [of_output.to(query.dtype)] * len(outputs))]

    fast, plain = partial(output_and_gradients, kernel=True), partial(output_and_gradients, kernel=False)
    name = "the attention kernel for windows and sinks" if in_parts else "the attention kernel for packed rows"
    return shortcuts.passes(name, fast, plain, shortcuts.rounding(dtype))


def _block_of(runs: list[tuple[Indices, int]]) -> _Block:
    queries = sum(len(path) - shared for path, shared in runs)
    path, shared = runs[0]
    if len(runs) == 1 and (not shared or queries * len(path) > _LARGEST_MASK):
        return _Block(queries, path, None)
    keys = np.unique(np.concatenate([path for path, _ in runs]))
    visible = np.concatenate([np.isin(keys, path) & (keys <= path[shared:, None]) for path, shared in runs])
    return _Block(queries, keys, torch.from_numpy(visible))
