"""The built-in engine on this machine's accelerator. Without one, the same tests rehearse on the CPU."""

import time

import numpy as np
import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardwise import Publisher
from shardwise.rl.generator.builtin import noise
from shardwise.rl.generator.builtin.engine import BuiltinEngine
from shardwise.rl.generator.builtin.slots import MaskedAttention
from shardwise.rl.generator.settings import GeneratorSettings, GeneratorSetup, WeightFiles
from shardwise.rl.model.attention_rule import AttentionRule
from shardwise.rl.model.settings import LoraSettings, ModelSettings
from shardwise.rl.records.requests import Sampling
from shardwise.weights import device
from shardwise.weights.device import graphs, kernels, shortcuts
from tests.support import models
from tests.support.replies import Prompted, from_engine

SAMPLING = Sampling(0.8, 24, 46, (1,), (), (5,))
REQUESTS = [Prompted((0, *(6 + at % 40 for at in range(9 * size))), (size, 100 + size)) for size in range(10)]


@pytest.fixture
def on():
    return device.select(0)


def engine_for(folder, dtype, from_files=True):
    model = ModelSettings(str(folder), dtype=dtype)
    files = WeightFiles() if from_files else None
    setup = GeneratorSetup(model, GeneratorSettings(), LoraSettings(), "g", [0], 1 << 20, 200, files=files)
    return BuiltinEngine(setup, models.tokenizer())


def generate(engine, sampling=SAMPLING):
    return from_engine(engine, REQUESTS, sampling)


@torch.no_grad()
def mean_gap(model, rollouts):
    """From the log-probabilities that plain transformers gives in fp32 on the host."""
    gaps = []
    for each in rollouts:
        logits = model(torch.tensor([each.prompt + each.response])).logits[0, len(each.prompt) - 1 : -1, :46] / 0.8
        logits[:, 5] = -torch.inf
        gaps.append(logits.log_softmax(1)[range(len(each.response)), each.response] - torch.tensor(each.logprobs))
    return torch.cat(gaps).abs().mean().item()


def test_the_device_draws_the_numbers_that_numpy_does(on):
    seeds = [0, 7, 2**64 - 1]
    streams = noise.streams(seeds, [0, 0, 0]).to(on)
    found = torch.cat([noise.gumbel(streams, 780) for _ in range(5)], 1).cpu()
    wanted = np.stack([np.random.default_rng(seed).gumbel(size=5 * 780) for seed in seeds])
    torch.testing.assert_close(found, torch.from_numpy(wanted).float(), rtol=1e-6, atol=1e-6)


def test_masked_attention_does_not_plan_again_for_each_length(on):
    """cuDNN's would, so a worker turns it off. This prints what that saves."""
    shapes = [(8, 12, 1, 128), *[(8, 2, tokens, 128) for tokens in (1, 1, 150, 150)]]
    query, key, value, keys, values = shortcuts.random_tensors(shapes, on, device.compute_dtype("auto", on))

    def seconds():
        start = time.perf_counter()
        for reach in range(100, 150):
            lengths = torch.arange(reach - 8, reach, device=on)
            output = MaskedAttention(lengths, reach)(query, key, value, keys, values, AttentionRule())
        assert output.isfinite().all()
        return time.perf_counter() - start

    assert on.type != "cuda" or not torch.backends.cuda.cudnn_sdp_enabled()
    as_we_run = seconds()
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *others], set_priority=True):
        print(f"masked attention at 50 lengths: {as_we_run:.3f} s, and {seconds():.3f} s with cuDNN first")


@pytest.mark.parametrize(
    ("architecture", "dtype", "tolerance"),
    [
        ("qwen2", "float32", 1e-4),
        ("qwen2", "bfloat16", 0.05),
        ("deepseek_v3", "bfloat16", 0.1),
        ("gemma2", "float32", 1e-4),
        ("gpt_oss", "bfloat16", 0.1),
        ("qwen3_5_text", "bfloat16", 0.1),
    ],
)
def test_the_shortcuts_stay_on_and_the_samples_are_the_model_s(tiny, on, architecture, dtype, tolerance, caplog):
    engine = engine_for(tiny(architecture), dtype)
    rollouts = generate(engine)
    assert mean_gap(transformers.AutoModelForCausalLM.from_pretrained(tiny(architecture)), rollouts) < tolerance
    assert engine.decoder.uses_kernel == kernels.available(on), caplog.text
    print(f"{architecture} in {dtype}: graphs are {'on' if engine.decoder.uses_graphs else 'off'}. {caplog.text}")
    if architecture == "qwen2":  # whether experts can be recorded depends on the device and on transformers
        assert engine.decoder.uses_graphs == graphs.available(on), caplog.text
        assert "going on without" not in caplog.text


@pytest.mark.parametrize("sampling", [SAMPLING, Sampling(1.0, 24, 46, (1,), (), (), 0.9, 20)], ids=["all", "top"])
def test_graphs_and_the_kernel_give_the_samples_of_the_plain_step(tiny, on, sampling):
    engine = engine_for(tiny("qwen2"), "float32")
    found = [generate(engine, sampling)]
    for uses_graphs in (graphs.available(on), False):
        assert engine.decoder.uses_graphs == graphs.available(on)
        engine.decoder.release()
        engine.decoder.uses_graphs, engine.decoder.uses_kernel = uses_graphs, False
        found.append(generate(engine, sampling))
    for fast, masked, plain in zip(*found, strict=True):
        assert fast.response == masked.response == plain.response
        assert fast.logprobs == pytest.approx(plain.logprobs, abs=1e-4)


def test_a_model_that_is_padded_decodes_there_too(tiny, on):
    rollouts = generate(engine_for(tiny("lfm2"), "float32"))
    assert mean_gap(transformers.AutoModelForCausalLM.from_pretrained(tiny("lfm2")), rollouts) < 1e-4


def test_it_samples_from_new_weights_after_a_sleep_and_without_one(tiny, on):
    engine, trained = engine_for(tiny("qwen2"), "float32", from_files=False), models.build("qwen2")
    with Publisher(trained, "127.0.0.1:0") as publisher:
        for version, sleeps in enumerate((False, False, True), 1):
            trained.load_state_dict(models.build("qwen2", seed=version).state_dict())
            publisher.push(version)
            if sleeps:
                engine.sleep()
                engine.wake_weights()
            engine.pull(publisher.address, version, 30)
            assert mean_gap(trained, generate(engine)) < 1e-4
        engine.disconnect()
    assert engine.decoder.uses_graphs == graphs.available(on)
