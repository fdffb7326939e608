"""vLLM's CPU back end packs its weights once, into places that no parameter points to. Elsewhere this does nothing."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.platforms import current_platform

from shardwise.errors import InputError
from shardwise.serving.weights.base import holds_experts


def make_repeatable(model: Any, config: Any, *, keep_plain: bool) -> None:
    """With `keep_plain`, a linear layer keeps its parameter beside the packed copy, as a direct reload needs."""
    if not current_platform.is_cpu():
        return
    if not config.enforce_eager:
        raise InputError("on a CPU vLLM needs enforce_eager: a compiled graph would keep the first packed weights")
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if method and holds_experts(layer):
            method.process_weights_after_loading = partial(_pack_experts, method, method.process_weights_after_loading)
        elif keep_plain and isinstance(method, UnquantizedLinearMethod):
            method.process_weights_after_loading = partial(_pack_beside, method.process_weights_after_loading)


def renew_packed_copies(layers: Iterable[Any]) -> None:
    """Of those that keep their plain weight too, as the head does."""
    for layer in layers:
        if hasattr(layer, "cpu_linear") and layer.weight.numel():
            layer.quant_method.process_weights_after_loading(layer)


def keeps_what_it_packs(tensor: torch.Tensor) -> bool:
    """zentorch may go on using the tensor that it is given."""
    return tensor.is_cpu and hasattr(torch.ops.zentorch, "zentorch_linear_unary")


def _pack_experts(method: Any, process: Any, layer: Any) -> None:
    kernel = method.moe_kernel
    process(layer)
    if kernel is not None and kernel is method.moe_kernel:  # vLLM does this only for a kernel that it has just made
        kernel.fused_experts.process_weights_after_loading(layer)


def _pack_beside(process: Any, layer: Any) -> None:
    plain = layer.weight
    process(layer)
    layer.weight = plain
