import copy

import pytest
import torch

from shardwise import Publisher, RunError
from shardwise.rl.generator.builtin import noise
from shardwise.rl.generator.builtin.padded_decoder import PaddedDecoder
from shardwise.rl.generator.builtin.sampling import draw, likeliest_only
from shardwise.rl.generator.builtin.slot_decoder import SlotDecoder
from shardwise.rl.generator.settings import GeneratorSettings, GeneratorSetup
from shardwise.rl.generator.worker import GeneratorWorker
from shardwise.rl.model import packed
from shardwise.rl.model.files import read_facts
from shardwise.rl.model.rotary import Rotary
from shardwise.rl.model.settings import LoraSettings, ModelSettings
from shardwise.rl.records.requests import Sampling
from tests.support import models
from tests.support.replies import Prompted, from_decoder, from_worker

SAMPLING = Sampling(0.7, 14, 46, (1, 2), ())
REQUESTS = [
    Prompted((0, 5, 6, 7, 8, 9, 10, 11), (1, 2, 3)),
    Prompted((0, 9), (4, 5, 6)),
    Prompted((0, 8, 7), tuple(range(7, 19))),
]


def decoder_for(model):
    model = copy.deepcopy(model)
    rotary = Rotary(model)
    if packed.switch_on(model, model.device, model.dtype):
        return PaddedDecoder(model, rotary)
    return SlotDecoder(model, None, rotary)


def generate(model, sampling=SAMPLING, rows=64, decoder=None):
    return from_decoder(decoder or decoder_for(model), REQUESTS, sampling, rows)


@pytest.mark.parametrize("architecture", ["llama", "lfm2", "gpt2", "mamba"])
def test_decoding_in_a_batch_equals_one_pass_over_each_sample(architecture):
    model = models.build(architecture)
    rollouts = generate(model)
    for rows in (1, 5):
        assert [each.response for each in generate(model, rows=rows)] == [each.response for each in rollouts]
    assert len({len(each.response) for each in rollouts}) > 1
    for rollout in rollouts:
        logits = model(torch.tensor([rollout.prompt + rollout.response])).logits[0, len(rollout.prompt) - 1 : -1]
        expected = (logits[:, :46] / 0.7).log_softmax(-1)[range(len(rollout.response)), rollout.response]
        assert list(rollout.logprobs) == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_model_without_a_cache_gives_the_same_samples():
    decoder = PaddedDecoder(model := models.build(), Rotary(model))
    decoder._cache_name = None
    assert [each.response for each in generate(model, decoder=decoder)] == [each.response for each in generate(model)]


def inputs_of(rows):
    decoder, shapes = decoder_for(models.build()), []
    decoder._model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    return generate(None, rows=rows, decoder=decoder), shapes


def test_a_prompt_is_read_once_and_finished_rows_leave():
    rollouts, shapes = inputs_of(64)
    assert shapes[0] == (1, 8 + 1 + 2)  # even the prompts' common first token is there once
    assert sum(shape.numel() for shape in shapes[1:]) == sum(len(each.response) - 1 for each in rollouts)


def test_a_finished_row_makes_room_before_the_others_end():
    requests = [Prompted((0, 5 + seed), (seed,)) for seed in range(20)]
    decoder, sizes = decoder_for(models.build()), []
    advance = decoder.advance
    decoder.advance = lambda: sizes.append(len(decoder._lengths)) or advance()
    lengths = [len(each.response) for each in from_decoder(decoder, requests, SAMPLING, 4)]
    in_turns = sum(max(lengths[start : start + 4]) - 1 for start in range(0, 20, 4))
    assert (max(sizes), len(sizes) < in_turns) == (4, True)


def test_top_k_and_top_p_keep_the_likeliest():
    logprobs = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log()
    assert likeliest_only(logprobs, 2, 1.0).exp()[0].tolist() == pytest.approx([0, 4 / 7, 0, 3 / 7])
    assert likeliest_only(logprobs, None, 0.75).exp()[0].tolist() == pytest.approx([0, 4 / 9, 2 / 9, 3 / 9])


def test_either_eos_of_the_generation_config_is_a_stop(tiny):
    assert read_facts(tiny()).eos_ids == (1, 2)
    rollouts = generate(models.build())
    assert {each.response[-1] for each in rollouts if each.stop_reason == "eos"} == {1, 2}
    assert all(len(each.response) == 14 for each in rollouts if each.stop_reason == "length")
    assert max(token for each in rollouts for token in each.response) < read_facts(tiny()).vocabulary == 47


def test_a_stop_string_may_span_tokens():
    model, decode = models.build(), models.tokenizer().decode
    first = generate(model, Sampling(0.7, 14, 46, (), ()))[0]
    stopped = generate(model, Sampling(0.7, 14, 46, (), (decode(first.response[3:6]),)))[0]
    assert (stopped.response, stopped.stop_reason) == (first.response[:6], "stop")


def test_draws_follow_the_distribution():
    probabilities = torch.tensor([0.3, 0.0, 0.05, 0.2, 0.1, 0.02, 0.33])
    streams = noise.streams(range(20_000), [0] * 20_000)
    counts = draw(probabilities.log().expand(20_000, -1), streams).bincount(minlength=7)
    assert (counts / 20_000).tolist() == pytest.approx(probabilities.tolist(), abs=0.01)
    assert counts[1] == 0


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gemma", "qwen3_moe", "mixtral"])
def test_a_synced_generator_equals_a_fresh_one_and_serves_only_once_it_holds_a_version(tiny, architecture):
    model = ModelSettings(str(tiny(architecture)))
    worker = GeneratorWorker(GeneratorSetup(model, GeneratorSettings(), LoraSettings(), "generator", [0], 1 << 20, 99))
    trained = models.build(architecture, seed=1)
    with Publisher(trained, "127.0.0.1:0") as publisher:
        with pytest.raises(RunError, match="holds no weights"):
            worker.resume()
        for version in (6, 7):
            trained.load_state_dict(models.build(architecture, seed=version).state_dict())
            publisher.push(version)
            worker.pull(publisher.address, version, 10)
            rollouts = from_worker(worker, REQUESTS, SAMPLING)
        worker.disconnect()
    assert rollouts == generate(models.build(architecture, seed=7).requires_grad_(False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("heeds_positions", [True, False])
def test_the_trial_tells_rounding_from_a_model_that_cannot_be_packed(dtype, heeds_positions):
    model = models.build(initializer_range=0.2).to(dtype)
    if not heeds_positions:
        model.register_forward_pre_hook(
            lambda _, given, named: (given, named | {"position_ids": None}), with_kwargs=True
        )
    assert (packed.switch_on(model, model.device, dtype) is None) == heeds_positions
