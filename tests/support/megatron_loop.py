"""A Megatron training loop as its users write one, and the same training in plain transformers."""

import itertools
from typing import NamedTuple
from unittest import mock

import torch
import transformers

from shardwise import MegatronModel, load
from shardwise.weights.checkpoint import manifest, verify
from tests.support import models
from tests.support.megatron import without_cuda

SIZES = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 8, "num_hidden_layers": 4}
EXPERTS = {"qwen3_moe": {"num_experts": 4}, "mixtral": {"num_local_experts": 4}}
PADDED_VOCABULARY = 128  # so that the last tensor-parallel rank holds nothing but padding
ROWS, LENGTH = 6, 8  # of a step's batch, which 1, 2 or 3 data-parallel ranks share
ADAM = {"lr": 1e-2, "betas": (0.9, 0.95), "eps": 1e-4, "weight_decay": 0.0}


class Layout(NamedTuple):
    tp: int = 1
    pp: int = 1
    ep: int = 1
    virtual: int | None = None  # stages on each pipeline rank


def batch(step):
    return torch.randint(3, 40, (ROWS, LENGTH + 1), generator=torch.Generator().manual_seed(step))


def save_tiny(architecture, folder):
    models.save_tiny(architecture, folder, **SIZES | EXPERTS.get(architecture, {}))
    return folder


def plain_loss(model, step):
    tokens = batch(step)
    return torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())


def plain_training(folder):
    """Yields the model and its optimizer after each step."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    for step in itertools.count():
        optimizer.zero_grad()
        plain_loss(model, step).backward()
        optimizer.step()
        yield model, optimizer


def tensors_of(checkpoint):
    """Its weights and optimizer state, whole, under their first names and in their own dtypes."""
    pieces = [piece for file in verify.open_files(checkpoint, manifest.read(checkpoint)) for piece in file.pieces]
    state = {
        piece.name: torch.zeros(piece.shape, dtype=getattr(torch, piece.dtype))
        for piece in pieces
        if not piece.name.startswith("rng/")
    }
    load(state, checkpoint)
    return state


def build_stages(folder, layout, dtype=torch.float32, **changes):
    """This rank's `GPTModel`s, with random weights, and the transformers config."""
    without_cuda()
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16 does not define it without Transformer Engine
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(layout.tp, layout.pp, layout.virtual, expert_model_parallel_size=layout.ep)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    theirs = transformers.AutoConfig.from_pretrained(folder)
    experts = 4 if theirs.model_type in EXPERTS else None
    spec = changes.pop("spec", _local_spec)
    settings = {
        "num_layers": theirs.num_hidden_layers,
        "hidden_size": theirs.hidden_size,
        "ffn_hidden_size": theirs.intermediate_size,
        "num_attention_heads": theirs.num_attention_heads,
        "num_query_groups": theirs.num_key_value_heads,
        "kv_channels": theirs.head_dim,
        "num_moe_experts": experts,
        "moe_ffn_hidden_size": getattr(theirs, "moe_intermediate_size", theirs.intermediate_size) if experts else None,
        "moe_router_pre_softmax": not getattr(theirs, "norm_topk_prob", True),
        "moe_router_load_balancing_type": "none",
        "qk_layernorm": "qwen3" in theirs.model_type,
        "add_qkv_bias": theirs.model_type == "qwen2",
        "add_bias_linear": False,
        "moe_grouped_gemm": False,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "normalization": "RMSNorm",
        "layernorm_epsilon": theirs.rms_norm_eps,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.virtual,
        "expert_model_parallel_size": layout.ep,
        # Batched, virtual stages on two ranks would mix up what is sent forward and what is sent back.
        "overlap_p2p_comm": bool(layout.virtual),
        "batch_p2p_comm": not layout.virtual,
        "microbatch_group_size_per_vp_stage": ROWS // 2,
    }
    config = TransformerConfig(**settings | changes)
    stages = [
        GPTModel(
            config,
            spec(config),
            PADDED_VOCABULARY,
            64,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            share_embeddings_and_output_weights=theirs.tie_word_embeddings,
            position_embedding_type="rope",
            rotary_base=theirs.rope_parameters["rope_theta"],
            vp_stage=stage,
        ).to(torch.cuda.current_device())
        for stage in (range(layout.virtual) if layout.virtual else [None])
    ]
    return stages, theirs


def _local_spec(config):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    return get_gpt_layer_local_spec(
        config.num_moe_experts, config.moe_grouped_gemm, config.qk_layernorm, normalization="RMSNorm"
    )


class Loop:
    """One rank's model, in Megatron's DDP, with one of Megatron's optimizers. `options` are the optimizer's."""

    def __init__(self, folder, layout, dtype=torch.float32, distributed=True, overlap=False, model=None, **options):
        stages, theirs = build_stages(folder, layout, dtype, **model or {})
        from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
        from megatron.core.distributed import finalize_model_grads as finalize
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
        from megatron.core.transformer.module import Float16Module

        config = stages[0].config
        ddp = DistributedDataParallelConfig(
            use_distributed_optimizer=distributed,
            grad_reduce_in_fp32=True,
            overlap_param_gather=overlap,
            overlap_grad_reduce=overlap,
            bucket_size=20_000,
        )
        if dtype != torch.float32:
            stages = [Float16Module(config, stage) for stage in stages]
        self.stages = [DistributedDataParallel(config, ddp, stage) for stage in stages]
        settings = {
            "lr": ADAM["lr"],
            "adam_beta1": ADAM["betas"][0],
            "adam_beta2": ADAM["betas"][1],
            "adam_eps": ADAM["eps"],
            "weight_decay": ADAM["weight_decay"],
            "clip_grad": 0.0,
            "bf16": config.bf16,
            "fp16": config.fp16,
            "params_dtype": dtype,
            "use_distributed_optimizer": distributed,
            "overlap_param_gather": overlap,
        }
        if options.get("optimizer_cpu_offload") and hasattr(OptimizerConfig, "validate"):
            settings["use_precision_aware_optimizer"] = True  # which newer releases demand for an offload
        # 0.16 compares Transformer Engine's version though it has none, and cuts fp32 shards that are not leaves.
        with mock.patch("megatron.core.optimizer.optimizer_config.is_te_min_version", lambda _: False), torch.no_grad():
            self.optimizer = get_megatron_optimizer(OptimizerConfig(**settings | options), self.stages)
        config.finalize_model_grads_func, config.grad_scale_func = finalize, self.optimizer.scale_loss
        if overlap:
            contexts = [stage.no_sync for stage in self.stages]
            config.no_sync_func = contexts if layout.virtual else contexts[0]
        self.state = MegatronModel(self.stages, theirs)

    def backward(self, step):
        """Returns the loss of each of this rank's rows, on the last stage."""
        for stage in self.stages:
            stage.zero_grad_buffer()
        self.optimizer.zero_grad()
        return run_schedule(self.stages, batch(step), forward_only=False)

    def train(self, *steps):
        for step in steps:
            self.backward(step)
            assert self.optimizer.step()[0]


def run_schedule(stages, tokens, *, forward_only):
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func

    rows = tokens.chunk(parallel_state.get_data_parallel_world_size())[parallel_state.get_data_parallel_rank()]
    rows = rows.to(torch.cuda.current_device()).split(1)
    feeds = [iter(rows) for _ in stages]
    return get_forward_backward_func()(
        forward_step_func=_forward_step,
        data_iterator=feeds if len(stages) > 1 else feeds[0],
        model=stages if len(stages) > 1 else stages[0],
        num_microbatches=len(rows),
        seq_length=LENGTH,
        micro_batch_size=1,
        forward_only=forward_only,
    )


def _forward_step(feed, stage):
    row = next(feed)
    positions = torch.arange(LENGTH, device=row.device)[None]
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=row.device).triu(1)
    return stage(row[:, :-1], positions, future, labels=row[:, 1:]), _mean_loss


def _mean_loss(losses):
    return losses.mean(), losses.mean().item()
