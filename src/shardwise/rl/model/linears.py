"""Give a model's large linear layers the device's faster matrix product, where it has one."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.weights.device import products, shortcuts

_LEAST_WEIGHTS = 1 << 16  # in a smaller layer, the call costs more than it saves


def speed_up(model: nn.Module, on: torch.device, dtype: torch.dtype) -> int:
    """If the device has the product and it passes a trial. Returns how many layers use it."""
    layers: list[Any] = [module for module in model.modules() if _is_large_and_plain(module)]
    if not layers or not products.available(on, dtype):
        return 0
    fast, plain = (partial(_try, linear, on, dtype) for linear in (products.linear, nn.functional.linear))
    if not shortcuts.passes("oneDNN's matrix products", fast, plain, shortcuts.rounding(dtype)):
        return 0
    for layer in layers:
        layer.forward = partial(_forward, layer, dtype)
    return len(layers)


def _is_large_and_plain(module: nn.Module) -> bool:
    return type(module) is nn.Linear and "forward" not in vars(module) and module.weight.numel() >= _LEAST_WEIGHTS


def _forward(layer: nn.Linear, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    weight = layer.weight
    # Tensor parallelism passes DTensors, which know only torch's own product.
    suits = type(inputs) is Tensor and inputs.numel() > 0 and inputs.dtype == weight.dtype == dtype
    return (products.linear if suits else nn.functional.linear)(inputs, weight, layer.bias)


def _try(linear: Any, on: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """The output and the gradients."""
    with shortcuts.differentiating():
        *operands, of_output = shortcuts.random_tensors([(2, 3, 40), (24, 40), (24,), (2, 3, 24)], on, dtype)
        output = linear(*(operand.requires_grad_() for operand in operands))
        return [output, *torch.autograd.grad(output, operands, of_output)]
