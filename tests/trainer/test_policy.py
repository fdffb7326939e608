"""The sharded model computes, and is updated, as the model of `from_pretrained` is under torch's AdamW."""

import io
import shutil

import pytest
import torch
import torch.distributed as dist
import transformers
from PIL import Image

from shardwise.rl.algorithms.settings import AlgorithmSettings
from shardwise.rl.model.settings import LoraSettings, ModelSettings
from shardwise.rl.model.vision import Vision
from shardwise.rl.records.rollout import Request, Sample, Sampling
from shardwise.rl.trainer.batching import plan_updates
from shardwise.rl.trainer.fsdp.learner import Learner
from shardwise.rl.trainer.messages import TrainerSetup
from shardwise.rl.trainer.settings import OffloadSettings, OptimSettings, TrainerSettings
from tests.support import models
from tests.support.processes import on_all, ranks

SAMPLING = Sampling(1.0, 9, 46, (1,), ())


@pytest.fixture(scope="module")
def two_ranks():
    with ranks(2) as processes:
        yield processes


def learner_for(folder, dtype="float32", lora=None, kl_coef=0.0, **trainer):
    model, algorithm = ModelSettings(str(folder), dtype), AlgorithmSettings(kl_coef=kl_coef)
    settings, optim = TrainerSettings(dist.get_world_size(), **trainer), OptimSettings(weight_decay=0.5)
    learner = Learner(TrainerSetup(model, settings, optim, algorithm, LoraSettings(lora), str(folder), 1 << 20))
    learner.policy.load()
    learner.policy.start()
    return learner


def step(learner, requests, advantage=1.0):
    ends = [((7, 8, 9), (0.0,) * 3, "length")]
    groups = [[Sample(each.rollouts(ends, SAMPLING, 0)[0], advantage)] for each in requests]
    images = {key: image for each in requests for key, image in zip(each.image_keys, each.images, strict=True)}
    tp = learner._setup.trainer.tp
    plans = plan_updates(groups, images, learner._setup.algorithm, dist.get_world_size() // tp, 200, packed=True)
    return learner.step(plans[dist.get_rank() // tp], SAMPLING, 0.01)


def whole(model):
    return {name: each.full_tensor().detach().clone() for name, each in model.named_parameters()}


def values_of(gate):
    return [gate.weight, gate.moe_statics.e_score_correction_bias]


def watch_the_router(folder, options):
    """Compares the router's parameters as each forward pass sees them, and its gradient."""
    learner, seen = learner_for(folder, "bfloat16", **options), []
    policy = learner.policy
    for model in filter(None, (policy.model, policy.reference)):
        model.model.layers[1].mlp.gate.register_forward_pre_hook(
            lambda gate, _: seen.append([each.detach().clone() for each in values_of(gate)])
        )
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    gate, requests = expected.model.layers[1].mlp.gate, [Request(tuple(range(4, 30)), (0,)), Request((30, 31), (0,))]
    step(learner, requests)
    assert seen
    for each in seen:
        torch.testing.assert_close(each, values_of(gate), rtol=0, atol=0)
    if policy.adapters:
        return
    trained = whole(policy.model)["model.layers.1.mlp.gate.weight"]
    for request in requests:
        logits = expected(torch.tensor([[*request.prompt, 7, 8]])).logits[0, -3:, :46].float()
        torch.nn.functional.cross_entropy(logits, torch.tensor([7, 8, 9])).backward()
    sharded = dict(policy.model.named_parameters())["model.layers.1.mlp.gate.weight"]
    moment = learner.optimizer.state[sharded]["exp_avg"].full_tensor()
    assert torch.cosine_similarity(moment.flatten(), gate.weight.grad.flatten(), 0) > 0.99
    step(learner, requests)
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
    text, pictured = Request((5, 6, 7), (0,)), Request(tuple(tokens), (0,), (file.getvalue(),))
    moved = []
    for requests, advantage in (
        ([text, text], 1),
        ([text, text], 0),
        ([text, pictured], 1),
        ([text, text], 1),
        ([text, pictured], 0),
    ):
        before = whole(learner.policy.model)
        step(learner, requests, advantage)
        changed = {name for name, each in whole(learner.policy.model).items() if not torch.equal(each, before[name])}
        tower = {name for name in before if ".visual." in name}
        assert changed >= before.keys() - tower
        moved.append(len(changed & tower) / len(tower))
    return moved


def test_a_tower_moves_only_in_updates_in_which_some_rank_had_an_image(tiny, two_ranks):
    assert on_all(two_ranks, watch_the_tower, tiny("qwen2_5_vl")) == [[0, 0, 1, 0, 1]] * 2
