"""Under context and expert parallelism, the loss and the gradient are those of one rank, and of plain transformers."""

import shutil
from functools import cache
from itertools import permutations
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.llama.modeling_llama import LlamaMLP

import shardwise
from shardwise.errors import InputError
from shardwise.rl.model import packed
from shardwise.rl.model.row_parts import HeadTrade, RowPart
from shardwise.rl.records.datum import Datum
from shardwise.rl.trainer.fsdp.division import Division
from shardwise.rl.trainer.settings import OffloadSettings
from shardwise.weights.adapters.dtensor import local_shards
from tests.support import models
from tests.support.processes import on_all, ranks
from tests.trainer.test_learner import DISTRIBUTION, EVEN, learner_for, passes_of
from tests.trainer.test_trees import compare_random_trees

WIDE = pytest.mark.all_pairs
USERS_LOSS = f"{__file__}:by_whole_samples"
FOUR_EXPERTS = {
    "qwen3_moe": {"num_experts": 4},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4},
}
WITH_EXPERTS = [*FOUR_EXPERTS, "qwen3_next", "qwen3_5_moe_text", "glm4_moe", "deepseek_v3"]
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [3.0] * 16, "factor": 2.0}


@pytest.fixture(scope="module")
def four():
    with ranks(4) as processes:
        yield processes


@pytest.fixture(scope="module")
def one():
    with ranks(1) as processes:
        yield processes


def by_whole_samples(tokens, settings):
    """Each token's gradient depends on all of its sample."""
    return -tokens.advantages * tokens.logprobs * (tokens.sample_sum(tokens.logprobs) / 50).tanh() - tokens.entropy / 9


def tree_of_data():
    """Two prompts, whose replies branch again. They are longer than a window, and some tokens have no weight."""
    rng, data = np.random.default_rng(0), []
    for prompt in (rng.integers(46, size=9), rng.integers(46, size=4)):
        reply = rng.integers(46, size=11)
        for kept, more in ((11, 0), (5, 8), (0, 3)):
            tokens = np.concatenate([prompt, reply[:kept], rng.integers(46, size=more)])
            weights = rng.choice([0, 0.05, 0.1], len(tokens), p=[0.2, 0.4, 0.4]) * (
                np.arange(len(tokens)) >= len(prompt)
            )
            weights[-1] = 0.1
            old = rng.normal(-4.2, 0.2, len(tokens))
            data.append(Datum(tokens, weights, advantages=rng.uniform(-2, 2), old_logprobs=old))
    return data


# Then a row of one token: fewer than the ranks that share it, and all other ranks have an empty micro-batch.
PASSES = [
    (tree_of_data(), "gspo"),
    (tree_of_data()[1:], USERS_LOSS),
    ([Datum([5, 6], [0, 1], advantages=1.0)], USERS_LOSS),
]


def plain_loss(model, datum, loss):
    tokens, weights = torch.tensor(datum.tokens).long(), torch.tensor(datum.weights)
    trained, advantage = weights.nonzero()[:, 0], float(datum.advantages[-1])
    logits = model(tokens[None]).logits[0, trained - 1, : DISTRIBUTION.vocabulary]
    distribution = torch.distributions.Categorical(logits=logits / DISTRIBUTION.temperature)
    logprobs = distribution.log_prob(tokens[trained])
    if loss == USERS_LOSS:
        return weights[trained] @ (-advantage * logprobs * (logprobs.sum() / 50).tanh() - distribution.entropy() / 9)
    mean = (logprobs - torch.tensor(datum.old_logprobs)[trained]).mean().detach()
    ratio = (logprobs - logprobs.detach() + mean).exp()
    return weights[trained] @ torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))


@cache
def by_transformers(folder):
    """Each pass's loss, their gradient by name, and its norm. Each datum is run alone."""
    model, losses = transformers.AutoModelForCausalLM.from_pretrained(folder), []
    for data, loss in PASSES:
        losses.append(sum(plain_loss(model, datum, loss) for datum in data))
    sum(losses).backward()
    gradient = {name: each.grad for name, each in model.named_parameters()}
    norm = torch.nn.utils.get_total_norm(gradient.values()).item()
    return [each.item() for each in losses], {name: each.numpy() for name, each in gradient.items()}, norm


def by_the_trainer(folder, layout):
    learner, seen = learner_for(folder, **{"micro_batch_tokens": 40, **layout}), {}
    settings, lengths, experts_held = learner.setup.trainer, passes_of(learner), set()
    assert_holds_what_the_division_says(learner, folder)
    for name, module in learner.sharded.model.named_modules():
        if name.endswith(".experts") and settings.ep > 1:
            module.register_forward_hook(lambda own, *_: experts_held.add(len(own.down_proj.to_local())), prepend=True)

    losses = [learner.forward_backward(data, loss).loss for data, loss in PASSES]
    learner.optimizer.step = lambda: seen.update(learner.gradient())
    norm = learner.optim_step(0.0).grad_norm
    assert max(lengths) <= -(-settings.micro_batch_tokens // settings.cp)
    assert experts_held == ({4 // settings.ep} if settings.ep > 1 else set())
    return losses, {name: each.numpy() for name, each in seen.items()}, norm


def assert_holds_what_the_division_says(learner, folder):
    """`shardwise plan` goes by it."""
    division = Division(models.on_meta(folder), learner.setup.trainer)
    for name, parameter in learner.sharded.model.named_parameters():
        indices = [torch.arange(length) for length in parameter.shape]
        for cut in division.cuts(name, parameter.shape):
            chunks = [*indices[cut.dim].chunk(cut.parts), *[torch.arange(0)] * cut.parts]
            indices[cut.dim] = chunks[cut.part_of(dist.get_rank())]
        (shard,) = local_shards(name, parameter)
        assert list(parameter.to_local().shape) == list(map(len, indices)), name
        assert not parameter.to_local().numel() or list(shard.offset) == [each[0] for each in indices], name


def assert_agree(found, wanted, tolerance=1e-4):
    (losses, gradient, norm), (wanted_losses, wanted_gradient, wanted_norm) = found, wanted
    assert losses == pytest.approx(wanted_losses, rel=tolerance)
    assert norm == pytest.approx(wanted_norm, rel=tolerance)
    assert gradient.keys() == wanted_gradient.keys()
    for name, each in wanted_gradient.items():
        assert np.linalg.norm(gradient[name] - each) <= tolerance * (np.linalg.norm(each) + 1e-3 * norm), name


def case(architecture, changes=None, *marks, **layout):
    name = "-".join([architecture, *(f"{key}{value}" for key, value in layout.items() if key != "offload")])
    return pytest.param(
        architecture, {**FOUR_EXPERTS.get(architecture, {}), **(changes or {})}, layout, marks=marks, id=name
    )


@pytest.mark.parametrize(
    ("architecture", "changes", "layout"),
    [
        case("qwen3_5_moe_text", cp=4, ep=4),  # two heads and one KV head; two recurrent key heads
        case("gpt_oss", {"num_attention_heads": 6, "num_key_value_heads": 3}, cp=2, ep=2, replicas=2),
        case("qwen3_moe", EVEN, cp=2, ep=2, tp=2),
        case("deepseek_v3", None, WIDE, ep=2, gradient_checkpointing=False),
        *(case(each, None, WIDE, ep=4) for each in WITH_EXPERTS),
        *(case(each, None, WIDE, cp=2, ep=2) for each in WITH_EXPERTS),
        *(
            case(each, None, WIDE, cp=4)
            for each in ("llama", "gpt2", "mistral", "gemma2", "gemma3_text", "qwen3_5_text")
        ),
        case("qwen3", {"num_attention_heads": 14, "num_key_value_heads": 2}, WIDE, cp=4, replicas=2),
        case("qwen2", EVEN, WIDE, cp=2, tp=2, gradient_checkpointing=False),
        case("qwen3_next", EVEN, WIDE, cp=2, ep=4, tp=2),
        case("mixtral", EVEN, WIDE, ep=2, tp=2, replicas=2),
        case("mixtral", None, WIDE, ep=4, packing=False),
        case("glm4_moe", None, WIDE, cp=2, ep=2, offload=OffloadSettings(params="disk", activations="host")),
    ],
)
def test_every_layout_has_the_loss_and_gradient_of_one_rank(tiny, one, four, architecture, changes, layout):
    folder = tiny(architecture, **changes)
    (of_one_rank,) = on_all(one, by_the_trainer, folder, {})
    for found in on_all(four, by_the_trainer, folder, layout):
        assert_agree(found, of_one_rank)
        assert_agree(found, by_transformers(folder))


@WIDE
def test_so_it_has_when_rotary_frequencies_change_within_a_row(tmp_path, four):
    rope = {**LONG_ROPE, "rope_theta": 100.0, "original_max_position_embeddings": 13}
    models.save_tiny("llama", tmp_path, rope_parameters=rope, max_position_embeddings=26)
    assert_agree(
        on_all(four, by_the_trainer, tmp_path, {"cp": 4, "micro_batch_tokens": 99})[0], by_transformers(tmp_path)
    )


@pytest.mark.parametrize("layout", [{"ep": 4}, pytest.param({"ep": 2, "cp": 2}, marks=WIDE)])
def test_a_rank_whose_experts_get_no_token_keeps_step(tmp_path, tiny, four, layout):
    folder = shutil.copytree(tiny("gpt_oss", num_local_experts=4), tmp_path / "model")
    biases = {f"model.layers.{at}.mlp.router.bias": torch.tensor([30.0, 30.0, 0.0, 0.0]) for at in range(2)}
    models.edit_weights(folder / "model.safetensors", biases)
    wanted = by_transformers(folder)
    assert not wanted[1]["model.layers.0.mlp.experts.down_proj"][2:].any()
    assert_agree(on_all(four, by_the_trainer, folder, layout)[0], wanted)


@WIDE
@pytest.mark.parametrize("architecture", ["qwen3_5_moe_text", "glm4_moe"])
def test_bf16_only_rounds(tiny, one, four, architecture):
    folder, bf16 = tiny(architecture, num_experts_per_tok=4), {"dtype": "bfloat16"}  # so that no choice can flip
    (wanted,) = on_all(one, by_the_trainer, folder, bf16)
    assert_agree(on_all(four, by_the_trainer, folder, {"cp": 2, "ep": 2, **bf16})[0], wanted, 0.1)


@WIDE
@pytest.mark.parametrize("architecture", ["qwen2_5_vl", "qwen3_5", "gemma3"])
def test_shared_rows_take_images(tiny, four, architecture):
    on_all(four, compare_random_trees, tiny(architecture), True, range(8, 10), cp=2)


@WIDE
def test_also_those_that_enter_in_several_layers(tmp_path, tiny, four):
    folder = shutil.copytree(tiny("qwen3_5"), tmp_path / "model")
    like = transformers.AutoConfig.from_pretrained(folder).to_dict()
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim")
    config = transformers.Qwen3VLConfig(
        text_config={name: like["text_config"][name] for name in sizes}
        | {"num_key_value_heads": 1, "rope_parameters": rope},
        vision_config=like["vision_config"] | {"model_type": "qwen3_vl_vision", "deepstack_visual_indexes": [0]},
        **{name: value for name, value in like.items() if name.endswith("_token_id")},
    )
    transformers.Qwen3VLForConditionalGeneration(config).save_pretrained(folder)
    on_all(four, compare_random_trees, folder, True, range(8, 10), cp=4)


def attend_with_traded_heads():
    torch.manual_seed(0)
    for heads, key_heads, tokens in ((8, 8, 8), (8, 2, 7), (6, 3, 5), (28, 4, 9), (10, 2, 6), (3, 1, 1), (2, 2, 3)):
        whole = [torch.randn(tokens, count, 4, requires_grad=True) for count in (heads, key_heads, key_heads)]
        gains, of_output = torch.randn(heads, 4, requires_grad=True), torch.randn(tokens, heads, 4)

        def attend(gains, *inputs):
            inputs = (each.transpose(0, 1) for each in inputs)
            return gains * scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True).transpose(0, 1)

        part = RowPart(tokens, dist.group.WORLD)
        trade = HeadTrade(part, heads)
        traded = [trade.to_heads(part.own(each, 0)) for each in whole]
        assert traded[0].shape[1] <= -(-heads // 4)
        output = trade.to_tokens(attend(trade.own(gains), *traded))[: part.real]
        own = slice(part.start, part.start + part.real)
        found = torch.autograd.grad(output, [gains, *whole], of_output[own])
        for each in found:
            dist.all_reduce(each)
        wanted = attend(gains, *whole)
        torch.testing.assert_close(output, wanted[own])
        torch.testing.assert_close(found, torch.autograd.grad(wanted, [gains, *whole], of_output))


def test_any_heads_and_lengths_can_be_traded(four):
    on_all(four, attend_with_traded_heads)


def whole_state(learner):
    named = dict(learner.sharded.model.named_parameters())
    moments = {
        f"{name}/{key}": learner.optimizer.state[each][key]
        for name, each in named.items()
        for key in ("exp_avg", "exp_avg_sq")
    }
    return {name: each.full_tensor().detach().clone() for name, each in (named | moments).items()}


def restore_each_from_each(folder, scratch, layouts):
    learners, saved = [learner_for(folder, **layout) for layout in layouts], []
    for at, learner in enumerate(learners):
        learner.forward_backward(PASSES[0][0][at:], USERS_LOSS)
        learner.optim_step(0.01)
        shardwise.save(scratch / str(at), model=learner.backend.state(), optimizer=learner.optimizer)
        saved.append(whole_state(learner))
    for source, target in permutations(range(len(layouts)), 2):
        learner = learners[target]
        shardwise.restore(scratch / str(source), model=learner.backend.state(), optimizer=learner.optimizer)
        torch.testing.assert_close(whole_state(learner), saved[source], rtol=0, atol=0)


@WIDE
@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_each_layout_restores_the_checkpoint_of_each_other(tmp_path, tiny, four, architecture):
    layouts = [{}, {"ep": 4}, {"ep": 2, "cp": 4}, {"ep": 2, "replicas": 2}, {"tp": 2, "cp": 2}]
    folder = tiny(architecture, **EVEN, **FOUR_EXPERTS[architecture], num_hidden_layers=1)
    on_all(four, restore_each_from_each, folder, tmp_path, layouts)


def start_with_tokens_that_meet_elsewhere(folder):
    """As if a model had a mixer that the trial of packing takes care of, and that sharing knows nothing of."""
    with (
        mock.patch.object(LlamaMLP, "forward", lambda self, states: states.cumsum(1)),
        mock.patch.object(packed, "same_logits", side_effect=[True] * 3 + [mock.DEFAULT], wraps=packed.same_logits),
        pytest.raises(InputError, match="llama model: a trial on a shared row gave other logits"),
    ):
        learner_for(folder, cp=4)


def test_all_ranks_refuse_a_model_whose_tokens_meet_where_none_are_traded(tiny, four):
    on_all(four, start_with_tokens_that_meet_elsewhere, tiny())
