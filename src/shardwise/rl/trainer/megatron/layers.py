"""The two layers that are torch's kernels and not Megatron's own."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from shardwise.weights import device


class SequenceParallelNorm(nn.RMSNorm):
    """For use without Transformer Engine. Megatron's fallback refuses sequence parallelism, which experts need."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: object) -> None:
        super().__init__(hidden_size, eps, device=device.current(), dtype=config.params_dtype)
        # Each rank sees other tokens, and by this mark Megatron adds up their gradients.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class CausalAttention(nn.Module):
    """Rows are padded on the right, so it needs no mask.

    Megatron's own keeps a score for each pair of tokens. Transformer Engine's prefers cuDNN, which plans anew for every
    shape, and ours change with every batch.
    """

    def __init__(self, config: Any, **_: object) -> None:
        super().__init__()
        self._scale = config.softmax_scale

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object) -> Tensor:
        """From [tokens, rows, heads, width] to [tokens, rows, heads * width]."""
        query, key, value = (torch.movedim(each, 0, 2) for each in (query, key, value))
        mixed = scaled_dot_product_attention(query, key, value, is_causal=True, scale=self._scale, enable_gqa=True)
        return mixed.movedim(2, 0).flatten(2).contiguous()
