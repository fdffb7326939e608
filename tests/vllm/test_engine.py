"""Check 1 against real vLLM: after real updates, a synced engine equals one started from the same weights."""

import os
import shutil

import pytest
import torch
import vllm
from safetensors.torch import load_file, save_file

from shardwise.errors import LayoutError, RunError
from tests.support import models
from tests.support.processes import Process, free_address, kept
from tests.vllm import support
from tests.vllm.support import SIZES, fresh_samples, start_engine, sync

IN_CI = [("llama", 2), ("qwen3_moe", 1), ("bloom", 1)]
PAIRS = [(name, tp) for name in ("llama", "qwen2", "qwen3", "gemma", "qwen3_moe", "mixtral") for tp in (1, 2)]
PAIRS += [("gpt_neox", 1)]  # vLLM runs it through transformers
HAS_LOAD_PLAN = vllm.__version_tuple__ >= (0, 34)
WHOLE = "go through vLLM's load_weights, in buckets"


def edited(source, target, edit):
    """A copy of a model's folder, with the tensors that `edit` makes of its own."""
    shutil.copytree(source, target)
    save_file(edit(load_file(source / "model.safetensors")), target / "model.safetensors", {"format": "pt"})
    return target


def parameter_bytes(architecture, **changes):
    return {name: each.nbytes for name, each in models.build(architecture, **SIZES, **changes).named_parameters()}


@pytest.mark.parametrize(
    ("architecture", "tp"),
    [*IN_CI, *(pytest.param(*pair, marks=pytest.mark.all_pairs) for pair in PAIRS if pair not in IN_CI)],
)
def test_a_synced_engine_equals_a_fresh_one(tiny, tmp_path, host, architecture, tp):
    synced = sync(host, tiny(architecture, **SIZES), tmp_path, tp=tp)
    assert synced.samples == fresh_samples(host, tmp_path, tp=tp)
    assert synced.logprobs == pytest.approx(synced.expected, abs=5e-4)
    assert any(WHOLE in each for each in synced.notices) == (architecture == "bloom" and not HAS_LOAD_PLAN)
    # Each rank takes its own boxes, and only the norms, the routers and the one KV head are on both.
    shared = ("norm", "k_proj", "v_proj", "mlp.gate.")
    sizes = parameter_bytes(architecture).items()
    assert synced.pulled == sum(nbytes * (tp if any(part in name for part in shared) else 1) for name, nbytes in sizes)


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.all_pairs)])
def test_a_quantised_model_pulls_its_own_boxes_within_the_budget(tiny, tmp_path, host, tp):
    """The embedding alone is eight times the budget."""
    changes = {"vocab_size": 8192, "num_key_value_heads": 2}
    options = {"tp": tp, "dtype": "bfloat16", "quantization": "fp8_per_channel"}
    synced = sync(host, tiny("qwen2", **{**SIZES, **changes}), tmp_path, budget=1 << 17, **options)
    assert synced.samples == fresh_samples(host, tmp_path, **options)
    assert synced.notices == []


@pytest.mark.parametrize("own_head", [False, True])
@pytest.mark.all_pairs
def test_a_tied_model_whose_files_have_a_head(tiny, tmp_path, host, own_head):
    def add_head(tensors):
        embedding = tensors["model.embed_tokens.weight"]
        return {**tensors, "lm_head.weight": embedding.flip(0) if own_head else embedding.clone()}

    synced = sync(host, edited(tiny("llama", **SIZES), tmp_path / "files", add_head), tmp_path / "saved")
    assert synced.logprobs == pytest.approx(synced.expected, abs=5e-4)
    assert synced.pulled == sum(parameter_bytes("llama", tie_word_embeddings=not own_head).values())


def make_untraceable():
    """The loading code of GLM-4 MoE, as if it computed with every tensor that it keeps."""
    from vllm.model_executor.models.glm4_moe import Glm4MoeForCausalLM

    os.environ["VLLM_RELOAD_MODE"] = "layerwise"
    load = Glm4MoeForCausalLM.load_weights
    Glm4MoeForCausalLM.load_weights = lambda model, weights: load(model, ((name, 1 * each) for name, each in weights))


def ignore_layers(*numbers):
    import transformers

    patterns = [rf"model\.layers\.{number}.*" for number in numbers]
    transformers.Glm4MoeForCausalLM._keys_to_ignore_on_load_unexpected = patterns


def test_whole_tensors_leave_out_the_layer_that_no_trainer_has(tiny, tmp_path, host):
    """transformers names two layers for GLM-4.5 too, and in the deeper model the first is a real one."""

    def add_layer(tensors):
        last = {name: each for name, each in tensors.items() if ".layers.1." in name}
        return {**tensors, **{name.replace(".layers.1.", ".layers.2."): each.clone() for name, each in last.items()}}

    folder = edited(tiny("glm4_moe", **SIZES, num_nextn_predict_layers=1), tmp_path / "files", add_layer)
    address = free_address()
    with Process(host) as trainer, Process(host) as engine:
        trainer.call(support.start_trainer, folder, address)
        trainer.call(support.update, 1, tmp_path / "saved")
        engine.call(make_untraceable)
        engine.call(ignore_layers, 1, 2)
        notices = engine.call(start_engine, folder, budget=1 << 16)
        _, rollouts = engine.call(support.generate, 1, address)
        expected = trainer.call(support.logprobs_by_transformers, rollouts)
    assert [logprob for each in rollouts for logprob in each.logprobs] == pytest.approx(expected, abs=5e-4)
    assert (WHOLE in notices[0], "beside the budget" in notices[1]) == (True, True)


def derive_the_final_norm():
    """Give Llama a hook that makes what the model computes with, as DeepSeek-V4's and Kimi K3's do."""
    from vllm.model_executor.models.llama import LlamaForCausalLM

    def hook(model):
        norm = model.model.norm
        weight = norm.weight.detach().clone()

        def forward(hidden, residual):
            return torch.rms_norm(hidden + residual, weight.shape, weight, norm.variance_epsilon), None

        norm.forward = forward

    LlamaForCausalLM.process_weights_after_loading = hook


def sleep_and_wake():
    """Returns whether the subscription was suspended when vLLM slept, and the transport that it names."""
    from shardwise.weights.sync.connection import Connection

    llm, events = kept.worker._engine._llm, []
    sleep, suspend = llm.sleep, Connection.suspend

    def noting_suspend(connection):
        events.append(f"suspend {connection.subscriber._feed._transport}")
        suspend(connection)

    def noting_sleep(level):
        events.append("sleep")
        sleep(level)
        for parameter in support.vllm_model().parameters():  # as a GPU's memory comes back
            parameter.data.fill_(3)

    llm.sleep, Connection.suspend = noting_sleep, noting_suspend
    kept.worker.sleep()
    kept.worker.wake_weights()
    kept.worker.wake_cache()
    return events


def test_after_a_sleep_a_pull_brings_back_the_weights_and_what_is_derived_from_them(tiny, tmp_path, host):
    address, folder = free_address(), tiny("llama", **SIZES)
    with Process(host) as trainer, Process(host) as engine:
        trainer.call(support.start_trainer, folder, address)
        engine.call(derive_the_final_norm)
        engine.call(start_engine, folder, transport="tcp")
        trainer.call(support.update, 1, tmp_path)
        engine.call(support.generate, 1, address)
        assert engine.call(sleep_and_wake) == ["suspend tcp", "sleep"]
        trainer.call(support.update, 2, tmp_path)
        _, rollouts = engine.call(support.generate, 2, address)
        expected = trainer.call(support.logprobs_by_transformers, rollouts)
    assert [logprob for each in rollouts for logprob in each.logprobs] == pytest.approx(expected, abs=5e-4)


@pytest.mark.all_pairs
def test_files_that_do_not_fill_the_model_are_refused(tiny, tmp_path, host):
    def drop(tensors):
        return {name: each for name, each in tensors.items() if name != "model.layers.1.self_attn.v_proj.weight"}

    folder = edited(tiny("llama", **SIZES), tmp_path / "files", drop)
    with Process(host) as engine, pytest.raises(LayoutError, match=r"do not fill vLLM's model.layers.1.self_attn.qkv"):
        engine.call(start_engine, folder)


@pytest.mark.all_pairs
def test_too_little_memory_is_no_fault_of_the_arguments(tiny, host):
    with Process(host) as engine, pytest.raises(RunError, match="vLLM has too little memory"):
        engine.call(start_engine, tiny("llama", **SIZES), kv_cache_memory_bytes=1000)
