"""The sharded model computes, and is updated, as the model of `from_pretrained` is under torch's AdamW."""

import io
import shutil

import pytest
import torch
import transformers
from PIL import Image

from shardwise.rl.algorithms.settings import AlgorithmSettings
from shardwise.rl.model.vision import Vision
from shardwise.rl.records.trajectory import Span, Trajectory
from shardwise.rl.trainer.settings import OffloadSettings
from tests.support import models
from tests.support.processes import on_all, ranks
from tests.trainer import test_learner
from tests.trainer.test_learner import DISTRIBUTION, Sample


@pytest.fixture(scope="module")
def two_ranks():
    with ranks(2) as processes:
        yield processes


def learner_for(folder, dtype="float32", kl_coef=0.0, **options):
    algorithm = AlgorithmSettings(kl_coef=kl_coef)
    return test_learner.learner_for(folder, 1.0, algorithm=algorithm, dtype=dtype, weight_decay=0.5, **options)


def step(learner, prompts, advantages=(1.0, 1.0)):
    reply = Span(0, 0, [7, 8, 9], [0.0] * 3)
    trajectories = [Trajectory([prompt, reply], [], 0.0, "length") for prompt in prompts]
    return test_learner.step(learner, list(map(Sample, trajectories, advantages)), 200, 0.01)


def whole(model):
    return {name: each.full_tensor().detach().clone() for name, each in model.named_parameters()}


def values_of(gate):
    return [gate.weight, gate.moe_statics.e_score_correction_bias]


def watch_the_router(folder, options):
    """Compares the router's parameters as each forward pass sees them, and its gradient."""
    learner, seen = learner_for(folder, "bfloat16", **options), []
    policy = learner.sharded
    for model in filter(None, (policy.model, learner.reference and learner.reference.state())):
        model.model.layers[1].mlp.gate.register_forward_pre_hook(
            lambda gate, _: seen.append([each.detach().clone() for each in values_of(gate)])
        )
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    gate, prompts = expected.model.layers[1].mlp.gate, [Span(None, 0, range(4, 30)), Span(None, 0, [30, 31])]
    step(learner, prompts)
    assert seen
    for each in seen:
        torch.testing.assert_close(each, values_of(gate), rtol=0, atol=0)
    if policy.adapters:
        return
    trained = whole(policy.model)["model.layers.1.mlp.gate.weight"]
    for prompt in prompts:
        logits = (
            expected(torch.tensor([[*prompt.tokens.tolist(), 7, 8]])).logits[0, -3:, :46].float()
            / DISTRIBUTION.temperature
        )
        torch.nn.functional.cross_entropy(logits, torch.tensor([7, 8, 9])).backward()
    sharded = dict(policy.model.named_parameters())["model.layers.1.mlp.gate.weight"]
    moment = learner.optimizer.state[sharded]["exp_avg"].full_tensor()
    assert torch.cosine_similarity(moment.flatten(), gate.weight.grad.flatten(), 0) > 0.99
    step(learner, prompts)
    assert torch.equal(seen[-1][0], trained)
    assert policy.staged_dtypes() == {name: each.dtype for name, each in expected.named_parameters()}


@pytest.mark.parametrize(
    "options",
    [{"kl_coef": 0.1}, {"lora": 2}, {"tp": 2}, {"replicas": 2, "offload": OffloadSettings(params="host")}],
    ids=["reference", "lora", "tp", "offloaded"],
)
def test_what_transformers_keeps_in_fp32_is_computed_with_and_trained_in_fp32(tiny, tmp_path, two_ranks, options):
    folder = shutil.copytree(tiny("ernie4_5_moe"), tmp_path / "model")
    changes = {
        "model.layers.1.mlp.moe_statics.e_score_correction_bias": 7 + 0.003 * torch.arange(4.0)[None],
        "model.layers.1.mlp.gate.weight": 0.1 * torch.randn(4, 64, generator=torch.Generator().manual_seed(0)),
    }
    models.edit_weights(folder / "model.safetensors", changes)
    on_all(two_ranks, watch_the_router, folder, options)


def watch_the_tower(folder):
    learner = learner_for(folder)
    Image.new("RGB", (56, 56), "red").save(file := io.BytesIO(), "png")
    tokens = Vision(folder, {}).expand("<|vision_start|><|image_pad|><|vision_end|>a", [file.getvalue()])
    text, pictured = Span(None, 0, [5, 6, 7]), Span(None, 0, tokens, images=(file.getvalue(),))
    moved = []
    for prompts, advantages in (
        ([text, text], (1, 1)),
        ([text, text], (0, 0)),
        ([text, pictured], (1, 1)),
        ([text, text], (1, 1)),
        ([text, pictured], (1, 0)),
        ([text, pictured], (0, 0)),
    ):
        before = whole(learner.sharded.model)
        step(learner, prompts, advantages)
        changed = {name for name, each in whole(learner.sharded.model).items() if not torch.equal(each, before[name])}
        tower = {name for name in before if ".visual." in name}
        assert changed >= before.keys() - tower
        moved.append(len(changed & tower) / len(tower))
    return moved


def test_a_tower_moves_only_in_updates_in_which_some_rank_had_an_image(tiny, two_ranks):
    assert on_all(two_ranks, watch_the_tower, tiny("qwen2_5_vl")) == [[0, 0, 1, 0, 1, 1]] * 2
