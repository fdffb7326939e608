"""A sample's numbers do not depend on what shares its batch, in the trainer or in the generator."""

import copy
import random

import pytest
import torch
import transformers

from shardwise.rl.algorithms.distribution import Distribution
from shardwise.rl.generator.builtin.padded_decoder import PaddedDecoder
from shardwise.rl.generator.builtin.slot_decoder import SlotDecoder
from shardwise.rl.model import packed
from shardwise.rl.model.rotary import Rotary
from shardwise.rl.records.datum import Datum
from shardwise.rl.records.requests import Sampling
from shardwise.rl.trainer.fsdp.forward import Forward
from tests.support import models, replay
from tests.support.replies import Prompted, from_decoder
from tests.support.trainers import micro_batch_of

LIMIT = 70
SAMPLING = Sampling(1.0, 8, 46, (1,), ())
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0 + at / 20 for at in range(16)],
    "long_factor": [1.0 + at for at in range(16)],
    "original_max_position_embeddings": LIMIT,
}
_DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0}
CONFIGS = {
    "longrope": ("phi3", {"rope_parameters": _LONGROPE, "original_max_position_embeddings": LIMIT}),
    "dynamic": ("llama", {"rope_parameters": _DYNAMIC, "max_position_embeddings": LIMIT}),
    "longrope with scales": (
        "phimoe",
        {"rope_parameters": _LONGROPE | {"short_mscale": 1.0, "long_mscale": 1.3}, "num_local_experts": 3},
    ),
    "dynamic in some layers": (
        "gemma3_text",
        {
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "full_attention": _DYNAMIC,
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            },
            "max_position_embeddings": LIMIT,
        },
    ),
    "scaled by place": (
        "llama4_text",
        {"no_rope_layers": [1, 0], "floor_scale": 66, "attn_scale": 3.0, "moe_layers": [], "intermediate_size_mlp": 88},
    ),
}
CASES = [(kind, packing) for kind in CONFIGS for packing in (True, False) if not packing or "longrope" in kind]
CASES.append(("dynamic", True))


def build(kind):
    architecture, changes = CONFIGS[kind]
    common = {name: getattr(models.config(), name) for name in ("vocab_size", "hidden_size", "intermediate_size")}
    common |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    common |= {"initializer_range": 0.15, "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 1}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **common, **copy.deepcopy(changes))
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def prompts():
    """With a common start: short ones, one whose samples grow past the limit, and two beyond it."""
    stream = random.Random(0)
    tokens = tuple(stream.randrange(3, 46) for _ in range(100))
    return [(*tokens[: length - 1], 3 + at) for at, length in enumerate((90, 5, LIMIT - 8, 30, LIMIT - 3, 75))]


def alone(model, tokens):
    """The log-probabilities that a fresh copy gives: dynamic NTK remembers its earlier calls."""
    fresh = copy.deepcopy(model)
    return fresh(torch.tensor([tokens])).logits[0, :, :46].log_softmax(-1), fresh


@pytest.mark.parametrize(("kind", "packing"), CASES)
def test_the_trainer_scores_each_sample_as_transformers_does_alone(kind, packing, caplog):
    plain, response = build(kind), (4, 9, 7, 7, 20, 31, 8, 5)
    data = [
        Datum(prompt + response[:length], [0] * len(prompt) + [1] * length, rollout_logprobs=0.0)
        for prompt in prompts()
        for length in (3, 8)
    ]
    model = copy.deepcopy(plain)
    forward = Forward(model, model.device, model.dtype, None, packing=packing)
    assert (forward.obstacle is None) == packing
    data.sort(key=lambda datum: datum.tokens[:-1].tolist())  # as a micro-batch has them
    logprobs, _ = forward(forward.collate(micro_batch_of(data)), Distribution(1.0, 46, ()))
    logprobs.sum().backward()

    wanted, gradient = [], 0
    for datum in data:
        distributions, fresh = alone(plain, datum.tokens.tolist())
        (trained,) = datum.weights.nonzero()
        wanted.append(distributions[trained - 1, datum.tokens[trained]])
        gradient += torch.autograd.grad(wanted[-1].sum(), fresh.get_input_embeddings().weight)[0]
    torch.testing.assert_close(logprobs, torch.cat(wanted), rtol=0, atol=1e-4)
    assert (model.get_input_embeddings().weight.grad - gradient).norm() < 1e-4 * gradient.norm()
    assert caplog.text.count("a sample grew past") == (kind != "scaled by place")


@pytest.mark.parametrize(("kind", "packing"), CASES)
def test_the_generator_draws_each_token_as_transformers_does_from_the_tokens_before_it(kind, packing, caplog):
    plain = build(kind)
    model, requests = copy.deepcopy(plain), [Prompted(prompt, (at,)) for at, prompt in enumerate(prompts())]
    rotary = Rotary(model)

    def generate(rows, tokens_a_read):
        return from_decoder(decoder, requests, SAMPLING, rows, tokens_a_read)

    with replay.graphs_on_the_cpu():
        if packing:
            assert packed.switch_on(model, model.device, model.dtype) is None
        decoder = SlotDecoder(model, None, rotary) if packing else PaddedDecoder(model, rotary)
        rollouts = generate(6, 4)
        assert [each.response for each in generate(2, 1)] == [each.response for each in rollouts]
    assert ("without CUDA graphs" in caplog.text) == (packing and kind == "longrope with scales")
    assert any(len(each.prompt) < LIMIT < len(each.prompt + each.response) - 1 for each in rollouts)
    with torch.no_grad():
        for each in rollouts:
            wanted = [
                alone(plain, each.prompt + each.response[:at])[0][-1, token] for at, token in enumerate(each.response)
            ]
            assert each.logprobs == pytest.approx(list(map(float, wanted)), abs=1e-4)


def test_a_sample_that_starts_a_row_again_keeps_its_random_stream():
    """With equal factors the limit changes nothing but that."""
    model, requests = build("longrope"), [Prompted(prompt, (at,)) for at, prompt in enumerate(prompts())]
    model.config.rope_parameters["long_factor"] = model.config.rope_parameters["short_factor"]
    responses = []
    for adapted in (torch.nn.Module(), model):
        finished = from_decoder(PaddedDecoder(model, Rotary(adapted)), requests, SAMPLING)
        responses.append([each.response for each in finished])
    assert responses[0] == responses[1]


def test_a_model_that_reads_its_padding_gets_prompts_of_equal_length():
    model = models.build("gemma2")
    model.register_forward_pre_hook(lambda _, given, named: (given, named | {"attention_mask": None}), with_kwargs=True)
    decoder, requests = (
        PaddedDecoder(model, Rotary(model)),
        [Prompted(prompt[: at + 2], (at,)) for at, prompt in enumerate(prompts())],
    )
    together, apart = (from_decoder(decoder, requests, SAMPLING, rows) for rows in (6, 1))
    assert together == apart


@pytest.mark.parametrize("architecture", ["roberta", "doge"])
def test_a_model_with_positions_or_masks_of_its_own_is_sampled_as_transformers_scores_it(architecture):
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=50, is_decoder=True, initializer_range=0.2, **sizes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    assert packed.switch_on(model, model.device, model.dtype)
    requests = [Prompted(prompt[: at + 2], (at,)) for at, prompt in enumerate(prompts())]
    for each in from_decoder(PaddedDecoder(model, Rotary(model)), requests, SAMPLING):
        distributions = alone(model, each.prompt + each.response)[0][len(each.prompt) - 1 : -1]
        wanted = distributions[range(len(each.response)), each.response]
        assert each.logprobs == pytest.approx(wanted.tolist(), abs=1e-4)
