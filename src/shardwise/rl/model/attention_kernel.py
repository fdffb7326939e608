"""Attention over a packed row by torch's variable-length kernel, which takes a window but no cap."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwise.rl.model.attention_parts import Attended
from shardwise.rl.model.attention_rule import AttentionRule
from shardwise.rl.records.packing import Indices
from shardwise.weights import device
from shardwise.weights.device import kernels


class _Call(NamedTuple):
    """Which queries and keys the kernel is given. None stands for all, in their order."""

    queries: Tensor | None
    keys: Tensor | None
    lengths: kernels.Lengths

    def of_queries(self, *tensors: Tensor) -> list[Tensor]:
        return [each if self.queries is None else each.index_select(0, self.queries) for each in tensors]

    def of_keys(self, *tensors: Tensor) -> list[Tensor]:
        return [each if self.keys is None else each.index_select(0, self.keys) for each in tensors]


class KernelAttention:
    """The kernel needs a copy of the shared keys and values for each run. Tensors are [tokens, heads, width]."""

    def __init__(self, runs: Sequence[tuple[Indices, int]], images: Sequence[range], on: torch.device) -> None:
        """`runs` has each one's path and shared length. The tokens of each of `images` see one another."""
        self._runs, self._on = runs, on
        self._images = [image for image in images if len(image) > 1]
        self._known = int(runs[0][0][runs[0][1]])  # tokens that have keys but no queries
        self._calls: dict[int | None, _Call] = {}

    def causal(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Plain causal attention, which torch differentiates itself."""
        call = self._backwards(None)
        key, value = call.of_keys(key, value)
        return kernels.varlen_attention(query, key, value, call.lengths, scale)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Attended:
        def by(call: _Call, window: int | None) -> Attended:
            inputs = [*call.of_queries(query), *call.of_keys(key, value)]
            return Attended(*kernels.varlen_part(inputs, call.lengths, rule.scale, window))

        whole = by(self._backwards(rule.window), rule.window)
        if ahead := self._ahead:
            assert ahead.queries is not None
            joined = Attended(*ahead.of_queries(*whole)).joined(by(ahead, None))
            for tensor, of_images in zip(whole, joined, strict=True):
                tensor.index_copy_(0, ahead.queries, of_images.to(tensor.dtype))
        return whole

    def gradients(
        self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule, whole: Attended, of_output: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        def by(call: _Call, window: int | None) -> tuple[Tensor, Tensor, Tensor]:
            inputs = [*call.of_queries(query), *call.of_keys(key, value)]
            results = call.of_queries(*whole, of_output)
            return kernels.varlen_part_gradients(inputs, results, call.lengths, rule.scale, window)

        backwards = self._backwards(rule.window)
        of_query, of_key, of_value = by(backwards, rule.window)
        if backwards.keys is not None:
            of_key = torch.zeros_like(key).index_add_(0, backwards.keys, of_key)
            of_value = torch.zeros_like(value).index_add_(0, backwards.keys, of_value)
        if ahead := self._ahead:
            places = ahead.queries, ahead.keys, ahead.keys
            for total, at, of_images in zip((of_query, of_key, of_value), places, by(ahead, None), strict=True):
                assert at is not None
                total.index_add_(0, at, of_images)
        return of_query, of_key, of_value

    def _backwards(self, window: int | None) -> _Call:
        """Each run's tokens attend to those before them. Shared keys that no window reaches are not copied."""
        if window not in self._calls:
            keys = [path[max(shared - window + 1, 0) :] if window else path for path, shared in self._runs]
            lengths = self._lengths([len(path) - shared for path, shared in self._runs], list(map(len, keys)))
            shares = any(shared for _, shared in self._runs)
            self._calls[window] = _Call(None, self._upload(np.concatenate(keys)) if shares else None, lengths)
        return self._calls[window]

    @cached_property
    def _ahead(self) -> _Call | None:
        """Each image's tokens attend to those after them, whatever the window. In reverse order, that is causal."""
        if not self._images:
            return None
        keys = np.concatenate([np.arange(image.stop - 1, image.start, -1) for image in self._images])
        counts = [len(image) - 1 for image in self._images]
        return _Call(self._upload(keys - 1 - self._known), self._upload(keys), self._lengths(counts, counts))

    def _lengths(self, queries: list[int], keys: list[int]) -> kernels.Lengths:
        of_queries, of_keys = (self._upload(np.array([0, *accumulate(each)], np.int32)) for each in (queries, keys))
        return kernels.Lengths(of_queries, of_keys, max(queries), max(keys))

    def _upload(self, array: NDArray[np.integer]) -> Tensor:
        return device.upload(torch.from_numpy(array), self._on)
