"""Gradients do not depend on rank count, micro-batch size or offload."""

import math
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

from shardwise import load
from shardwise.data.batching import plan_updates
from shardwise.data.rollout import Rollout, Sample, Sampling
from shardwise.rl.settings import AlgorithmSettings
from shardwise.trainer import forward
from shardwise.trainer.learner import Learner
from shardwise.trainer.messages import TrainerSetup
from shardwise.trainer.settings import OffloadSettings, OptimSettings, TrainerSettings
from tests.support.processes import run_ranks

SAMPLING = Sampling(0.7, 9, 46, (1,), ())


def samples(count):
    rng = random.Random(0)
    made = []
    for index in range(count):
        prompt, response = (tuple(rng.randrange(46) for _ in range(rng.randint(1, 9))) for _ in range(2))
        mask = tuple(at != 2 for at in range(len(response)))
        rollout = Rollout(prompt, response, (0.0,) * len(response), mask, "length", SAMPLING, 0)
        made.append(Sample(rollout, 0.0 if index % 4 == 3 else rng.uniform(-2, 2)))
    return made


def plain_gradient(folder, batch):
    model, total = transformers.AutoModelForCausalLM.from_pretrained(folder), 0
    for sample in batch:
        rollout = sample.rollout
        logits = model(torch.tensor([rollout.prompt + rollout.response])).logits[0, len(rollout.prompt) - 1 : -1]
        logprobs = (logits[:, :46] / 0.7).log_softmax(-1)[range(len(rollout.response)), rollout.response]
        total -= sample.advantage * logprobs[list(rollout.loss_mask)].sum()
    (total / sum(sum(sample.rollout.loss_mask) for sample in batch)).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def learner_for(folder, max_grad_norm=None, **trainer):
    settings = TrainerSettings(dist.get_world_size(), **trainer)
    optim = OptimSettings(max_grad_norm=max_grad_norm)
    learner = Learner(
        TrainerSetup(str(folder), "auto", settings, optim, AlgorithmSettings(), str(folder), 1 << 20, 0, 0, 60)
    )
    load(learner.model, folder)
    return learner


def step(learner, batch, tokens):
    updates = plan_updates([batch], 1, dist.get_world_size(), tokens, skip_flat=True)[dist.get_rank()]
    return learner.step(updates, SAMPLING, 1e-3)


def compare_with_plain(folder, count, tokens, max_grad_norm=None, **trainer):
    learner, expected, seen = learner_for(folder, max_grad_norm, **trainer), plain_gradient(folder, samples(count)), {}
    learner.optimizer.step = lambda: seen.update({n: p.grad.full_tensor() for n, p in learner.model.named_parameters()})
    with mock.patch.object(forward, "to_device", wraps=forward.to_device) as to_device:
        result = step(learner, samples(count), tokens)
    assert all(call.args[0].input_ids.numel() <= tokens for call in to_device.call_args_list)

    norm = torch.nn.utils.get_total_norm(expected.values()).item()
    scale = max_grad_norm / norm if max_grad_norm else 1
    assert result.metrics["grad_norm"] == pytest.approx(norm, rel=1e-5)
    torch.testing.assert_close(seen, {name: scale * each for name, each in expected.items()}, rtol=1e-4, atol=1e-6)
    return to_device.call_count


@pytest.mark.parametrize(
    ("architecture", "ranks", "count", "tokens", "options"),
    [
        ("llama", 1, 11, 1000, {"gradient_checkpointing": False}),
        ("llama", 1, 11, 18, {"max_grad_norm": 0.01}),
        ("llama", 2, 11, 40, {"offload": OffloadSettings(params="disk", activations="host")}),
        ("llama", 3, 11, 18, {"offload": OffloadSettings(params="host")}),
        ("llama", 3, 2, 1000, {}),
        ("qwen3_moe", 3, 2, 1000, {}),
        ("gemma2", 2, 11, 40, {}),
    ],
)
def test_the_gradient_is_that_of_the_plain_computation(tiny, architecture, ranks, count, tokens, options):
    passes = run_ranks(ranks, compare_with_plain, tiny(architecture), count, tokens, **options)
    assert len(set(passes)) == 1
    assert (passes[0] == 1) == (tokens == 1000)


def one_micro_batch_at_a_time(folder):
    learner, events, to_device = learner_for(folder), [], forward.to_device
    learner.model.register_forward_pre_hook(lambda *_: events.append("forward"))
    with mock.patch.object(forward, "to_device", lambda *arguments: events.append("move") or to_device(*arguments)):
        step(learner, samples(8), 18)
    return events


def test_only_the_running_micro_batch_goes_to_the_device(tiny):
    (events,) = run_ranks(1, one_micro_batch_at_a_time, tiny())
    assert len(events) > 4
    assert events == ["move", "forward"] * (len(events) // 2)


def step_with_an_infinite_advantage(folder):
    learner = learner_for(folder, 1.0)
    before = [parameter.full_tensor() for parameter in learner.parameters]
    result = step(learner, [Sample(samples(1)[0].rollout, math.inf), *samples(3)], 100)
    assert result.skipped_updates == 1
    torch.testing.assert_close([parameter.full_tensor() for parameter in learner.parameters], before, rtol=0, atol=0)
    assert math.isfinite(step(learner, samples(3), 100).metrics["grad_norm"])


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(tiny):
    run_ranks(2, step_with_an_infinite_advantage, tiny())


def test_schedules():
    def rates(**settings):
        return [OptimSettings(lr=1, **settings).lr_at(step, 6) for step in range(1, 7)]

    assert rates(warmup_steps=2) == [0.5, 1, 1, 1, 1, 1]
    assert rates(warmup_steps=2, schedule="linear", final_lr_fraction=0.2) == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.4])
    assert rates(schedule="cosine")[::3] == pytest.approx([1, 0.5])
    assert rates(warmup_steps=10)[-1] == 0.6
