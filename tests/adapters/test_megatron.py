"""Against the real Megatron Core, on gloo."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

from shardwise import LayoutError, MegatronModel, Publisher, Subscriber, load
from tests.support import models
from tests.support.processes import free_address, ranks, results, run_ranks

SIZES = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 8, "num_hidden_layers": 4}
EXPERTS = {"qwen3_moe": {"num_experts": 4}, "mixtral": {"num_local_experts": 4}}
PADDED_VOCABULARY = 128  # so that the last tensor-parallel rank holds nothing but padding


def build(folder, tp, pp, ep):
    warnings.simplefilter("ignore")  # that Transformer Engine and Apex are missing
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    # What Megatron asks of CUDA even when it runs on a CPU.
    mock.patch.object(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor).start()
    mock.patch.object(torch.cuda, "current_device", lambda: "cpu").start()
    mock.patch.object(type(tensor_parallel.get_cuda_rng_tracker()), "fork", lambda *_: contextlib.nullcontext()).start()
    mock.patch("megatron.core.transformer.moe.moe_utils.te_general_gemm", None, create=True).start()

    parallel_state.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep)
    theirs = transformers.AutoConfig.from_pretrained(folder)
    experts = 4 if theirs.model_type in EXPERTS else None
    config = TransformerConfig(
        num_layers=theirs.num_hidden_layers,
        hidden_size=theirs.hidden_size,
        ffn_hidden_size=theirs.intermediate_size,
        num_attention_heads=theirs.num_attention_heads,
        num_query_groups=theirs.num_key_value_heads,
        kv_channels=theirs.head_dim,
        num_moe_experts=experts,
        moe_ffn_hidden_size=getattr(theirs, "moe_intermediate_size", theirs.intermediate_size) if experts else None,
        moe_router_pre_softmax=not getattr(theirs, "norm_topk_prob", True),
        moe_router_load_balancing_type="none",
        qk_layernorm="qwen3" in theirs.model_type,
        add_qkv_bias=theirs.model_type == "qwen2",
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        normalization="RMSNorm",
        layernorm_epsilon=theirs.rms_norm_eps,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        expert_model_parallel_size=ep,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm"),
        PADDED_VOCABULARY,
        64,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        parallel_output=False,
        share_embeddings_and_output_weights=theirs.tie_word_embeddings,
        position_embedding_type="rope",
        rotary_base=theirs.rope_parameters["rope_theta"],
    )
    return model.eval(), theirs


@torch.no_grad()
def megatron_logits(model):
    from megatron.core import parallel_state

    tokens = torch.arange(3, 20)[None]
    if not model.pre_process:
        dist.recv(hidden := torch.empty(17, 1, 64), parallel_state.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(hidden)
    output = model(tokens, torch.arange(17)[None], torch.ones(1, 1, 17, 17, dtype=torch.bool).triu(1))
    if model.post_process:
        return output.tolist()
    dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    return None


def load_and_publish(folder, address, mode, *parallelism):
    model, config = build(folder, *parallelism)
    load(state := MegatronModel(model, config), folder)
    with Publisher(state, address, mode=mode) as publisher:
        collectives = dist.group.WORLD._get_sequence_number_for_group()
        with mock.patch.object(model, "sharded_state_dict", side_effect=AssertionError):
            for version in (1, 2):
                publisher.push(version)
                publisher.wait(version)
                publisher.reclaim()
        assert dist.group.WORLD._get_sequence_number_for_group() == collectives
    return megatron_logits(model)


@pytest.mark.parametrize(
    ("architecture", "tp", "pp", "ep", "mode"),
    [
        ("qwen2", 2, 1, 1, "staged"),
        ("qwen3", 4, 1, 1, "direct"),  # more ranks than query groups, so a group is cut
        ("llama", 2, 2, 1, "direct"),
        ("mixtral", 1, 1, 2, "staged"),
        ("qwen3_moe", 1, 2, 2, "staged"),
        ("mixtral", 2, 1, 2, "direct"),
    ],
)
def test_files_to_megatron_to_transformers(tmp_path, architecture, tp, pp, ep, mode):
    sizes = SIZES | EXPERTS.get(architecture, {})
    models.save_tiny(architecture, tmp_path, **sizes)
    source, engine, address = (
        models.build(architecture, **sizes),
        models.build(architecture, 1, **sizes),
        free_address(),
    )
    with ranks(tp * pp * ep) as processes, Subscriber(engine, address) as subscriber:
        for process in processes:
            process.start(load_and_publish, tmp_path, address, mode, tp, pp, ep)
        for version in (1, 2):
            assert subscriber.pull(version, timeout=200).bytes == sum(each.nbytes for each in source.parameters())
        logits = torch.tensor(results(processes)[-1])
    torch.testing.assert_close(engine.state_dict(), source.state_dict(), rtol=0, atol=0)
    # A wrong description would pass the round trip too, but not this.
    torch.testing.assert_close(logits[..., : source.config.vocab_size], models.logits(source), rtol=0, atol=2e-5)


def describe_with_another_config(folder):
    model, config = build(folder, 1, 1, 1)
    config.intermediate_size += 8
    load(MegatronModel(model, config), folder)


def test_a_config_of_another_model_is_refused(tiny):
    with pytest.raises(LayoutError, match=r"linear_fc1\.weight is .*gate_proj.* but the config has \(96, 64\)"):
        run_ranks(1, describe_with_another_config, tiny())
