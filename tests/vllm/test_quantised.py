"""Quantised releases, which vLLM gets dequantised, and a vLLM that quantises what it pulls."""

import json
import os

import pytest
import torch
import transformers

from shardwise import Publisher
from shardwise.base.sizes import DEFAULT_BUDGET, format_bytes, parse_budget
from shardwise.rl.generator.settings import WeightFiles
from shardwise.weights.adapters.describe import describe
from shardwise.weights.checkpoint.safetensors import encode_header
from shardwise.weights.layout import Box, Piece
from tests.cli.test_plan_at_scale import QWEN2_7B, QWEN3_30B, plan, sizes
from tests.support import models
from tests.support.processes import Process, free_address, kept
from tests.support.quantised import by_transformers, save_release
from tests.vllm import support
from tests.vllm.support import SIZES, start_engine

EXPERTS_IN_FP8 = {"dtype": "bfloat16", "quantization": "online", "quantization_config": {"moe": "fp8_per_block"}}


def logprobs_of(rollouts):
    return [logprob for each in rollouts for logprob in each.logprobs]


def publish_dequantised(folder, address):
    kept.model = by_transformers(folder)
    kept.publisher = Publisher(kept.model, address)
    kept.publisher.push(1)


def in_all_pairs(*values):
    return pytest.param(*values, marks=pytest.mark.all_pairs)


@pytest.mark.parametrize(
    ("architecture", "options", "tolerance"),
    [
        ("qwen3_moe", {}, 5e-4),
        in_all_pairs("qwen3_moe", {"files": WeightFiles(1)}, 5e-4),
        in_all_pairs("qwen2", {"files": WeightFiles(1), "lora": 4, "dtype": "bfloat16"}, 0.2),
        # vLLM's gpt-oss is 4e-3 from transformers' on unquantised files too.
        in_all_pairs("gpt_oss", {"files": WeightFiles(1)}, 1e-2),
        in_all_pairs("gpt_oss", {}, 1e-2),
    ],
    ids=["fp8 pulled", "fp8 from files", "fp8 under adapters", "mxfp4 from files", "mxfp4 pulled"],
)
def test_vllm_runs_the_model_that_transformers_dequantises(tiny, tmp_path, host, architecture, options, tolerance):
    folder, address = save_release(tiny(architecture, **SIZES), tmp_path / "release"), free_address()
    with Process(host) as trainer, Process(host) as engine:
        trainer.call(publish_dequantised, folder, address)
        engine.call(start_engine, folder, **options)
        _, rollouts = engine.call(support.generate, 1, None if options else address)
        expected = trainer.call(support.logprobs_by_transformers, rollouts)
    assert logprobs_of(rollouts) == pytest.approx(expected, abs=tolerance)


def compute_fp8_experts_in_torch():
    """vLLM's only kernel for them on a CPU needs AMX. All else, from loading to quantising, stays vLLM's own."""
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe

    def plain(values, scales):
        return values.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)

    def compute(output, hidden, first, second, weights, chosen, method, first_scales, second_scales, *_):
        total = torch.zeros(hidden.shape, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            tokens, slots = (chosen == expert).nonzero(as_tuple=True)
            gate, up = (hidden[tokens].float() @ plain(first[expert], first_scales[expert]).T).chunk(2, -1)
            rows = (torch.nn.functional.silu(gate) * up) @ plain(second[expert], second_scales[expert]).T
            total.index_add_(0, tokens, rows * weights[tokens, slots, None])
        output.copy_(total)

    cpu_moe.CPUExpertsFp8._supports_current_device = staticmethod(lambda: True)
    cpu_moe.prepare_fp8_moe_layer_for_cpu = lambda first, second: (first, second)
    cpu_moe.fused_experts_cpu = compute


def dtypes_of_experts():
    return {each.dtype for name, each in support.vllm_model().named_parameters() if name.endswith("w13_weight")}


@pytest.mark.all_pairs
def test_a_mixture_is_quantised_a_layer_at_a_time_whatever_the_budget(tiny, tmp_path, host):
    """A layer's experts are 4.5 times the budget, as those of Qwen3-30B-A3B are of the default."""
    folder = tiny("qwen3_moe", **{**SIZES, "hidden_size": 128, "moe_intermediate_size": 128})
    layer, address = 3 * 3 * 128 * 128 * 2, free_address()
    with Process(host) as trainer, Process(host) as engine, Process(host) as fresh:
        trainer.call(support.start_trainer, folder, address)
        engine.call(compute_fp8_experts_in_torch)
        notices = engine.call(start_engine, folder, budget=1 << 16, **EXPERTS_IN_FP8)
        for version in (1, 2):
            trainer.call(support.update, version, tmp_path)
            pulled, synced = engine.call(support.generate, version, address)
        assert engine.call(dtypes_of_experts) == {torch.float8_e4m3fn}
        fresh.call(compute_fp8_experts_in_torch)
        fresh.call(start_engine, tmp_path, files=WeightFiles(2), **EXPERTS_IN_FP8)
        assert logprobs_of(synced) == logprobs_of(fresh.call(support.generate, 2)[1])
    assert notices == [f"vLLM quantises whole layers, which takes {format_bytes(layer)} beside the budget"]
    assert pulled == sum(each.nbytes for each in models.tensors_in(tmp_path).values())


def save_headers_alone(folder, dimensions):
    """The weight file is a hole of the right size, as a vLLM that pulls reads only its header."""
    config = transformers.AutoConfig.for_model(**dimensions)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    (folder / "config.json").write_text(json.dumps({**dimensions, "architectures": [type(model).__name__]}))
    pieces = [Piece(each.names, each.shape, Box.whole(each.shape), each.dtype) for each in describe(model).pieces]
    header = encode_header(pieces, [piece.name for piece in pieces], {})
    (folder / "model.safetensors").write_bytes(header)
    os.truncate(folder / "model.safetensors", len(header) + sum(piece.nbytes for piece in pieces))
    models.tokenizer().save_pretrained(folder)


@pytest.mark.all_pairs
@pytest.mark.parametrize(
    ("dimensions", "options"),
    [
        ({**QWEN2_7B, "tie_word_embeddings": True}, {"dtype": "bfloat16", "quantization": "fp8_per_channel"}),
        ({**QWEN3_30B, "vocab_size": 1024}, EXPERTS_IN_FP8),
    ],
    ids=["7B", "30B-A3B"],
)
def test_the_default_budget_takes_a_layer_of_a_real_model_and_plan_knows_the_rest(tmp_path, host, dimensions, options):
    save_headers_alone(tmp_path, {**dimensions, "num_hidden_layers": 1})
    with Process(host) as engine:
        engine.call(compute_fp8_experts_in_torch)
        notices = engine.call(start_engine, tmp_path, budget=parse_budget(DEFAULT_BUDGET), **options)
    found = plan(tmp_path, "generator.engine=vllm", "generator.engine_args.quantization=fp8", device=None)
    layer = format_bytes(sizes(found, "generator")["a layer to be quantised"])
    assert notices == [f"vLLM quantises whole layers, which takes {layer} beside the budget"]
