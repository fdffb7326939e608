"""LoRA on stacked experts: a pair of factors for each expert, applied to the tokens that go there.

peft adds the factors' product to every expert's weights in each forward pass. That takes a second copy of a layer's
experts and a gradient of that size, and a decoding step would rewrite all of them for a few tokens.
"""

from typing import Any

import torch
from torch import Tensor, nn

_RANK_MULTIPLE = 8  # a grouped product takes rows of a multiple of 16 bytes


def can_be_adapted(experts: nn.Module) -> bool:
    """Whether the module says how it computes, as those do whose kernel transformers can choose."""
    return all(hasattr(experts, name) for name in ("has_gate", "has_bias", "is_transposed"))


class AdaptedExperts:
    """Gives the module the children `lora_A` [experts, rank, inputs] and `lora_B` [experts, outputs, rank].

    It then computes in place of the module's `forward`, with whichever experts this rank has of it.
    """

    def __init__(self, experts: Any, matrices: list[str], rank: int, scale: float, dtype: torch.dtype) -> None:
        self._experts, self._matrices, self._scale = experts, matrices, scale
        self.is_on = True
        experts.lora_A, experts.lora_B = nn.Module(), nn.Module()
        for matrix in matrices:
            count, outputs, inputs = getattr(experts, matrix).shape
            if experts.is_transposed:
                outputs, inputs = inputs, outputs
            for holder, shape in ((experts.lora_A, (count, rank, inputs)), (experts.lora_B, (count, outputs, rank))):
                holder.register_parameter(matrix, nn.Parameter(torch.empty(shape, dtype=dtype, device="meta")))
        experts.forward = self.forward

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` and `weights` are [tokens, choices]. Nothing is read back from the device."""
        experts = self._experts
        numbers, order = chosen.flatten().sort(stable=True)
        own = torch.arange(len(experts.down_proj), dtype=numbers.dtype, device=numbers.device)
        ends = torch.searchsorted(numbers, own, right=True, out_int32=True)
        rows = hidden[order // chosen.shape[1]]
        if experts.has_gate:
            rows = experts._apply_gate(self._project("gate_up_proj", rows, numbers, ends))
        else:
            rows = experts.act_fn(self._project("up_proj", rows, numbers, ends))
        rows = self._project("down_proj", rows, numbers, ends)
        if getattr(experts, "has_post_expert_norm", False):
            rows = experts._apply_post_expert_norm(rows, numbers)
        by_token: Tensor = rows[order.argsort()].unflatten(0, chosen.shape)
        return (by_token * weights.unsqueeze(-1)).sum(1).to(hidden.dtype)

    def _project(self, matrix: str, rows: Tensor, numbers: Tensor, ends: Tensor) -> Tensor:
        """`rows` are sorted by their experts' `numbers`, and `ends` says where each expert's stop."""
        from transformers.integrations.moe import _grouped_linear

        experts = self._experts
        bias = getattr(experts, f"{matrix}_bias")[numbers] if experts.has_bias else None
        result: Tensor = _grouped_linear(rows, getattr(experts, matrix), ends, bias, experts.is_transposed)
        if not (self.is_on and matrix in self._matrices):
            return result
        down, up = getattr(experts.lora_A, matrix), getattr(experts.lora_B, matrix)
        if spare := -down.shape[1] % _RANK_MULTIPLE:
            down, up = nn.functional.pad(down, (0, 0, 0, spare)), nn.functional.pad(up, (0, spare))
        added: Tensor = _grouped_linear(_grouped_linear(rows, down, ends), up, ends)
        return result + added * self._scale
