"""Megatron models whose tensors would have the right names and shapes, but another meaning."""

from typing import Any

from torch import nn

from shardwise.errors import InputError, LayoutError
from shardwise.weights.adapters.module import unwrap

# Settings of a `TransformerConfig` that must be off, each with what it does. Older releases lack some.
_NOT_MAPPED = {
    "layernorm_zero_centered_gamma": "stores each norm's weight less one",
    "rotary_interleaved": "orders the rows of each query and key head in pairs",
    "attention_output_gate": "puts a gate's rows among those of the queries",
    "multi_latent_attention": "has other projections than queries, keys and values",
    "moe_mlp_glu_interleave_size": "interleaves the rows of the experts' gate and up projections",
    "glu_linear_offset": "shifts what the up projection gives",
    "use_mup": "scales what the embedding and the head give",
    "fp8_param": "stores the weights quantised",
    "fp4_param": "stores the weights quantised",
}
_SAME_IN_BOTH = {
    "num_layers": "num_hidden_layers",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
}


def check_settings(model: Any, theirs: Any) -> None:
    """`theirs` is the transformers config that the model is said to follow."""
    if not hasattr(model, "share_embeddings_and_output_weights"):
        raise InputError(
            f"MegatronModel takes a GPTModel, in Megatron's wrappers or not; this is {type(model).__name__}"
        )
    ours = model.config
    for setting, effect in _NOT_MAPPED.items():
        if value := getattr(ours, setting, None):
            raise LayoutError(f"{setting}={value} {effect}, which is not mapped to transformers' tensors")
    if not ours.gated_linear_unit:
        raise LayoutError("gated_linear_unit=False leaves out the gate projection, and only gated models are mapped")
    for setting, counterpart in _SAME_IN_BOTH.items():
        if (value := getattr(ours, setting)) != getattr(theirs, counterpart, value):
            raise LayoutError(
                f"the model has {setting}={value}, but the config {counterpart}={getattr(theirs, counterpart)}"
            )
    if (tied := model.share_embeddings_and_output_weights) != bool(getattr(theirs, "tie_word_embeddings", False)):
        raise LayoutError(
            f"the model has share_embeddings_and_output_weights={tied}, but the config tie_word_embeddings={not tied}"
        )


def check_not_split(module: nn.Module) -> None:
    """For a module that is given as it is. Its tensors would be taken for whole ones, and the ranks for replicas."""
    model: Any = unwrap(module)
    if any(kind.__module__.startswith("megatron.") for kind in type(model).__mro__) and any(
        size > 1 for size in parallel_sizes(getattr(model, "config", None))
    ):
        raise InputError(
            f"this {type(model).__name__} is split over ranks; pass shardwise.MegatronModel(model, transformers_config)"
        )


def parallel_sizes(config: Any) -> list[int]:
    kinds = ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")
    return [getattr(config, f"{kind}_parallel_size", None) or 1 for kind in kinds]
