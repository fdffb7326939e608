import numpy as np
import pytest
import torch
from shardwise.generator.sampling import draw

from shardwise import Publisher, RunError
from shardwise.data.rollout import Request, Sampling
from shardwise.generator.builtin import BuiltinEngine
from shardwise.generator.settings import GeneratorSettings, GeneratorSetup
from shardwise.generator.worker import GeneratorWorker
from shardwise.model.files import read_facts
from tests.support import models

SAMPLING = Sampling(0.7, 14, 46, (1, 2), ())
REQUESTS = [
    Request((0, 5, 6, 7, 8, 9, 10, 11), (1, 2, 3)),
    Request((0, 9), (4, 5, 6)),
    Request((0, 8, 7), tuple(range(7, 19))),
]


def generate(model, sampling=SAMPLING, rows=64):
    groups = BuiltinEngine(model, rows, models.tokenizer().decode).generate(REQUESTS, sampling, 7)
    return [rollout for group in groups for rollout in group]


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "mamba"])
def test_decoding_in_a_batch_equals_one_pass_over_each_sample(architecture):
    model = models.build(architecture)
    rollouts = generate(model)
    assert [each.response for each in generate(model, rows=1)] == [each.response for each in rollouts]
    assert len({len(each.response) for each in rollouts}) > 1
    for rollout in rollouts:
        logits = model(torch.tensor([rollout.prompt + rollout.response])).logits[0, len(rollout.prompt) - 1 : -1]
        expected = (logits[:, :46] / 0.7).log_softmax(-1)[range(len(rollout.response)), rollout.response]
        assert list(rollout.logprobs) == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_model_without_a_cache_gives_the_same_samples():
    engine = BuiltinEngine(models.build(), 64, str)
    expected = [each.response for each in engine.generate(REQUESTS, SAMPLING, 0)[2]]
    engine._cache_name = None
    assert [each.response for each in engine.generate(REQUESTS, SAMPLING, 0)[2]] == expected


def test_a_prompt_is_read_once_and_finished_rows_leave():
    model, shapes = models.build(), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    rollouts = generate(model)
    assert shapes[0] == (3, 8)
    assert sum(shape.numel() for shape in shapes[1:]) == sum(len(each.response) - 1 for each in rollouts)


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
    streams = [np.random.default_rng(seed) for seed in range(20_000)]
    counts = draw(probabilities.log().expand(len(streams), -1), streams).bincount(minlength=7)
    assert (counts / len(streams)).tolist() == pytest.approx(probabilities.tolist(), abs=0.01)
    assert counts[1] == 0


@pytest.mark.parametrize("architecture", ["gemma", "qwen3_moe"])
def test_a_synced_generator_equals_a_fresh_one_and_serves_only_the_version_it_holds(tiny, architecture):
    worker = GeneratorWorker(GeneratorSetup(str(tiny(architecture)), "auto", GeneratorSettings(), "generator", 0))
    trained = models.build(architecture, seed=1)
    with Publisher(trained, "127.0.0.1:0") as publisher:
        worker.subscribe(publisher.address, 1 << 20)
        with pytest.raises(RunError, match="holds None"):
            worker.generate(REQUESTS, SAMPLING, 7)
        for version in (6, 7):
            trained.load_state_dict(models.build(architecture, seed=version).state_dict())
            publisher.push(version)
            worker.pull(version, 10)
            groups = worker.generate(REQUESTS, SAMPLING, version)
        worker._subscriber.close()
    assert [rollout for group in groups for rollout in group] == generate(
        models.build(architecture, seed=7).requires_grad_(False)
    )
