"""Megatron's process groups, and this rank's part of its `GPTModel`."""

import math
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils

from shardwise.rl.trainer.megatron.layers import CausalAttention, SequenceParallelNorm
from shardwise.rl.trainer.megatron.layout import RankLayout


def join_groups(layout: RankLayout, seed: int, timeout: float) -> None:
    trainer = layout.trainer
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=trainer.tp,
        pipeline_model_parallel_size=trainer.pp,
        expert_model_parallel_size=trainer.ep,
        expert_tensor_parallel_size=layout.expert_tp,
        distributed_timeout_minutes=math.ceil(timeout / 60),
        create_gloo_process_groups=False,  # only Megatron's own checkpoints use them
    )
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
    if not hasattr(moe_utils, "te_general_gemm"):  # without Transformer Engine, 0.16's router reads an unset name
        moe_utils.te_general_gemm = None


def build_model(layout: RankLayout, dtype: torch.dtype, softmax_scale: float) -> Any:
    """With random weights. It has no position embedding of its own: each pass is given the rotary angles."""
    config = TransformerConfig(
        **_of_the_model(layout),
        **_of_the_experts(layout),
        **_of_the_layout(layout),
        softmax_scale=softmax_scale,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        calculate_per_token_loss=True,  # Megatron then divides by nothing: the weights have the denominator already
        transformer_impl="transformer_engine" if HAVE_TE else "local",
        apply_rope_fusion=HAVE_TE,
        bias_activation_fusion=HAVE_TE,
    )
    return GPTModel(
        config,
        _block_spec(config),
        vocab_size=layout.padded_vocabulary,
        max_sequence_length=layout.architecture.context,
        pre_process=layout.stage == 0,
        post_process=layout.stage == layout.trainer.pp - 1,
        share_embeddings_and_output_weights=layout.architecture.tied,
        position_embedding_type="none",
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )


def _of_the_model(layout: RankLayout) -> dict[str, Any]:
    model = layout.architecture
    return {
        "num_layers": model.layers,
        "hidden_size": model.width,
        "ffn_hidden_size": model.mlp_width,
        "num_attention_heads": model.heads,
        "num_query_groups": model.kv_heads,
        "kv_channels": model.head_width,
        "add_qkv_bias": model.qkv_bias,
        "qk_layernorm": model.qk_norm,
        "add_bias_linear": False,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.epsilon,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }


def _of_the_experts(layout: RankLayout) -> dict[str, Any]:
    # Even for a dense model, Megatron refuses rows of varying length with its default dispatcher.
    options: dict[str, Any] = {"moe_token_dispatcher_type": "alltoall"}
    if experts := layout.architecture.experts:
        options |= {
            "num_moe_experts": experts.number,
            "moe_ffn_hidden_size": experts.width,
            "moe_layer_freq": [int(layer in experts.layers) for layer in range(layout.architecture.layers)],
            "moe_router_topk": experts.chosen,
            "moe_router_pre_softmax": not experts.renormalised,
            "moe_router_load_balancing_type": "none",
            "moe_router_dtype": "fp32",
            "moe_grouped_gemm": HAVE_TE,
            "moe_permute_fusion": HAVE_TE,
        }
    return options


def _of_the_layout(layout: RankLayout) -> dict[str, Any]:
    trainer = layout.trainer
    options: dict[str, Any] = {
        "tensor_model_parallel_size": trainer.tp,
        "sequence_parallel": trainer.tp > 1,
        "pipeline_model_parallel_size": trainer.pp,
        "expert_model_parallel_size": trainer.ep,
        "expert_tensor_parallel_size": layout.expert_tp,
        "variable_seq_lengths": True,
        "deallocate_pipeline_outputs": True,
    }
    if trainer.pp > 1:
        stages = [["decoder"] * len(layout.layers_of(stage)) for stage in range(trainer.pp)]
        stages[0].insert(0, "embedding")
        stages[-1].append("loss")
        options["pipeline_model_parallel_layout"] = stages
    if trainer.gradient_checkpointing:
        options |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return options


def _block_spec(config: Any) -> Any:
    block = get_gpt_decoder_block_spec(config, use_transformer_engine=HAVE_TE, normalization="RMSNorm")
    for layer in block.layer_specs:
        layer.submodules.self_attention.submodules.core_attention = CausalAttention
    if HAVE_TE:
        return block
    block.layer_norm = SequenceParallelNorm
    for layer in block.layer_specs:
        layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = SequenceParallelNorm
        if config.qk_layernorm:
            attention = layer.submodules.self_attention.submodules
            attention.q_layernorm = attention.k_layernorm = SequenceParallelNorm
    return block
