"""Matrix products in fp32 through oneDNN, on a CPU with AVX-512.

torch gives them to MKL, which leaves those instructions unused on AMD's processors, and is slow with few rows.
"""

from typing import Any

import torch
from torch import Tensor

from shardwise.weights.device.choice import HOST


def available(on: torch.device, dtype: torch.dtype) -> bool:
    """Whether `linear` is worth using. In bf16, torch takes oneDNN by itself."""
    has_library = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return on == HOST and dtype == torch.float32 and has_library


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As torch's, with gradients. There must be at least one row of inputs."""
    product: Any = _Linear.apply if torch.is_grad_enabled() else _product
    outputs: Tensor = product(inputs.reshape(-1, weight.shape[1]), weight, bias)
    return outputs.view(*inputs.shape[:-1], len(weight))


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        context.save_for_backward(rows if weight.requires_grad else None, weight)
        return _product(rows, weight, bias)

    @staticmethod
    def backward(context: Any, of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), wanted = context.saved_tensors, context.needs_input_grad
        return (
            _product(of_outputs, weight.T, None) if wanted[0] else None,
            _product(of_outputs.T, rows.T, None) if wanted[1] else None,
            of_outputs.sum(0) if wanted[2] else None,
        )
