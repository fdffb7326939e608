"""vLLM's CPU back end packs its weights once, into places that no parameter points to. Elsewhere this does nothing."""

from functools import partial
from typing import Any

import torch
from vllm.platforms import current_platform

from shardwise.errors import InputError


def make_repeatable(model: Any, config: Any) -> None:
    if not current_platform.is_cpu():
        return
    if not config.enforce_eager:
        raise InputError("on a CPU vLLM needs enforce_eager: a compiled graph would keep the first packed weights")
    for layer in model.modules():
        if hasattr(layer, "w13_weight"):
            method = layer.quant_method
            method.process_weights_after_loading = partial(_pack_experts, method, method.process_weights_after_loading)


def renew_packed_copy(layer: Any) -> None:
    """Of a layer that keeps its plain weight too, as the head does."""
    if hasattr(layer, "cpu_linear") and layer.weight.numel():
        layer.quant_method.process_weights_after_loading(layer)


def safe_to_repack(scratch: torch.Tensor) -> torch.Tensor:
    """zentorch may go on using the tensor that it is given."""
    return scratch.clone() if scratch.is_cpu and hasattr(torch.ops.zentorch, "zentorch_linear_unary") else scratch


def _pack_experts(method: Any, process: Any, layer: Any) -> None:
    kernel = method.moe_kernel
    process(layer)
    if kernel is not None:  # vLLM does this only the first time
        kernel.fused_experts.process_weights_after_loading(layer)
