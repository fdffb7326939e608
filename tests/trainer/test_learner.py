"""Gradients do not depend on rank count, micro-batch size, packing or offload."""

import math
import random
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

from shardwise.rl.algorithms.distribution import Distribution
from shardwise.rl.algorithms.settings import AlgorithmSettings
from shardwise.rl.data.settings import RolloutSettings
from shardwise.rl.model.settings import LoraSettings, ModelSettings
from shardwise.rl.records.trajectory import Span, Trajectory
from shardwise.rl.trainer import activations
from shardwise.rl.trainer.fsdp import forward
from shardwise.rl.trainer.messages import TrainerSetup
from shardwise.rl.trainer.settings import OffloadSettings, OptimSettings, TrainerSettings
from shardwise.run.update import update_policy
from tests.support import memory
from tests.support.processes import run_ranks
from tests.support.trainers import OwnRank

DISTRIBUTION = Distribution(0.7, 46, ())
GRPO = AlgorithmSettings()
EVEN = {"num_attention_heads": 4, "num_key_value_heads": 2}


class Sample(NamedTuple):
    trajectory: Trajectory
    advantage: float

    @property
    def datum(self):
        return self.trajectory.data(self.advantage)[0]


def samples(count, lengths=(1, 9)):
    """In groups of three, whose responses often begin alike. A response's third token is not sampled."""
    rng = random.Random(0)
    made = []
    for index in range(count):
        if index % 3 == 0:
            prompt = [rng.randrange(46) for _ in range(rng.randint(*lengths))]
        response = [rng.randrange(2), *(rng.randrange(46) for _ in range(rng.randint(*lengths) - 1))]
        spans = [Span(None, 0, prompt)]
        for tokens, sampled in ((response[:2], True), (response[2:3], False), (response[3:], True)):
            if tokens:
                spans.append(Span(len(spans) - 1, 0, tokens, [0.0] * len(tokens) if sampled else None))
        made.append(Sample(Trajectory(spans, [], 0.0, "length"), 0.0 if index % 4 == 3 else rng.uniform(-2, 2)))
    return made


def plain_gradient(folder, batch, entropy_coef):
    model, total = transformers.AutoModelForCausalLM.from_pretrained(folder), 0
    for sample in batch:
        tokens, sampled = torch.tensor(sample.datum.tokens).long(), torch.tensor(sample.datum.weights != 0)
        distribution = torch.distributions.Categorical(logits=model(tokens[None]).logits[0, :-1, :46] / 0.7)
        gains = sample.advantage * distribution.log_prob(tokens[1:])
        total -= (gains + entropy_coef * distribution.entropy())[sampled[1:]].sum()
    (total / sum(sample.trajectory.length for sample in batch)).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def learner_for(
    folder,
    max_grad_norm=None,
    packing=True,
    algorithm=GRPO,
    *,
    dtype="auto",
    lora=None,
    weight_decay=0.0,
    distribution=DISTRIBUTION,
    **trainer,
):
    model = ModelSettings(str(folder), dtype, packing=packing)
    settings = TrainerSettings(ranks=dist.get_world_size(), **trainer)
    optim = OptimSettings(max_grad_norm=max_grad_norm, weight_decay=weight_decay)
    setup = TrainerSetup(model, settings, optim, algorithm, LoraSettings(lora), distribution, str(folder), 1 << 20)
    return OwnRank(setup)


def step(learner, batch, tokens, lr=1e-3):
    learner.limit_micro_batches(tokens)
    config = SimpleNamespace(algorithm=learner.setup.algorithm, rollout=RolloutSettings())
    trajectories, advantages = zip(*batch, strict=True)
    return update_policy(learner, [trajectories], [advantages], config, lr)


def passes_of(learner):
    """Fills with the number of tokens in each forward pass."""
    passes = []
    learner.sharded.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: passes.append(ids[0].numel()))
    return passes


def compare_with_plain(folder, batch, tokens, max_grad_norm=None, logits_at_once=7, **options):
    learner, seen = learner_for(folder, max_grad_norm, **options), {}
    passes = passes_of(learner)
    learner.optimizer.step = lambda: seen.update(learner.gradient())
    with mock.patch.object(activations, "LOGITS_AT_ONCE", logits_at_once), memory.resident_rise() as rise:
        result = step(learner, batch, tokens)
    assert max(passes) <= tokens

    expected = plain_gradient(folder, batch, learner.setup.algorithm.entropy_coef)
    norm = torch.nn.utils.get_total_norm(expected.values()).item()
    scale = max_grad_norm / norm if max_grad_norm else 1
    assert result.metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)
    torch.testing.assert_close(seen, {name: scale * each for name, each in expected.items()}, rtol=1e-4, atol=2e-6)
    return len(passes), learner.sharded.forward.obstacle, rise.bytes


@pytest.mark.parametrize(
    ("architecture", "ranks", "count", "tokens", "options"),
    [
        ("llama", 1, 11, 1000, {"gradient_checkpointing": False}),
        ("llama", 1, 11, 18, {"max_grad_norm": 0.01}),
        ("llama", 1, 11, 40, {"algorithm": AlgorithmSettings(entropy_coef=0.3)}),
        ("llama", 2, 11, 40, {"packing": False}),
        ("llama", 2, 11, 18, {"offload": OffloadSettings(params="disk", activations="host")}),
        ("llama", 3, 11, 18, {"offload": OffloadSettings(params="host")}),
        ("llama", 3, 2, 1000, {}),
        ("llama", 4, 11, 1000, {"replicas": 2}),
        ("qwen3_moe", 3, 2, 1000, {}),
        ("deepseek_v3", 1, 11, 40, {}),
        ("granite", 1, 11, 40, {}),
        ("lfm2", 2, 11, 40, {}),
        ("mamba", 1, 11, 40, {}),
    ],
)
@pytest.mark.one_in(2)
def test_the_gradient_is_that_of_the_plain_computation(tiny, architecture, ranks, count, tokens, options):
    outcomes = run_ranks(ranks, compare_with_plain, tiny(architecture), samples(count), tokens, **options)
    ((passes, obstacle),) = {outcome[:2] for outcome in outcomes}
    assert (passes == 1) == (tokens == 1000)
    assert bool(obstacle) == (architecture in ("lfm2", "mamba") or "packing" in options)


@pytest.mark.parametrize(
    ("architecture", "changes", "ranks", "options"),
    [
        ("qwen3", EVEN, 4, {"max_grad_norm": 0.01}),
        ("qwen2", EVEN, 4, {"replicas": 2}),
        ("llama", {}, 2, {}),  # one KV head, so only the MLP is split
        ("qwen3_moe", {**EVEN, "num_experts": 4}, 4, {}),
        ("mixtral", {**EVEN, "num_local_experts": 4}, 2, {}),
    ],
)
@pytest.mark.one_in(2)
def test_so_is_it_under_tensor_parallelism(tiny, architecture, changes, ranks, options):
    run_ranks(ranks, compare_with_plain, tiny(architecture, **changes), samples(11), 40, tp=2, **options)


def test_samples_of_20000_tokens_take_no_square_of_memory(tiny):
    batch = samples(2, lengths=(10_000, 10_100))
    ((passes, _, rise),) = run_ranks(1, compare_with_plain, tiny(num_hidden_layers=1), batch, 31_000, None, 512)
    assert passes == 1
    assert rise < 20_000**2  # one byte for each pair of one sample's tokens


def work_of_a_step(folder, batch, algorithm):
    learner, heads = learner_for(folder, algorithm=algorithm), []
    passes, score = passes_of(learner), forward._score
    with (
        mock.patch.object(activations, "LOGITS_AT_ONCE", 7),
        mock.patch.object(forward, "_score", lambda *given: heads.append(len(given[-1])) or score(*given)),
        mock.patch.object(torch.Tensor, "backward", autospec=True, side_effect=torch.Tensor.backward) as backward,
    ):
        metrics = step(learner, batch, 1000).metrics
    return passes, backward.call_count, max(heads), metrics["tokens/computed"], metrics["tokens/trained"]


def test_a_step_does_only_the_work_that_the_gradient_needs(tiny):
    batch = samples(12)
    needed = [each.datum.tokens[: each.datum.weights.nonzero()[0][-1]] for each in batch if each.advantage]
    prefixes = len({tuple(tokens[:end]) for tokens in needed for end in range(1, len(tokens) + 1)})
    sampled = sum(each.trajectory.length for each in batch)
    assert run_ranks(1, work_of_a_step, tiny(), batch, GRPO) == [([prefixes], 1, 7, prefixes, sampled)]
    flat = [Sample(each.trajectory, 0.0) for each in batch]
    assert run_ranks(1, work_of_a_step, tiny(), flat, GRPO)[0][1] == 0


def steps_with_silent_episodes(folder):
    learner, silent = learner_for(folder), Sample(Trajectory([], [], 1.0, "eos"), 1.0)
    flat = Sample(samples(1)[0].trajectory, 0.0)
    return [step(learner, batch, 100).metrics["tokens/trained"] for batch in ([silent], [silent, flat])]


def test_an_episode_need_not_have_sampled_anything(tiny):
    assert run_ranks(1, steps_with_silent_episodes, tiny()) == [[0, samples(1)[0].trajectory.length]]


def one_micro_batch_at_a_time(folder):
    learner = learner_for(folder)
    events, collate = passes_of(learner), learner.sharded.forward.collate
    learner.sharded.forward.collate = lambda *arguments: events.append("move") or collate(*arguments)
    step(learner, samples(8), 18)
    return [event == "move" for event in events]


def test_only_the_running_micro_batch_goes_to_the_device(tiny):
    (events,) = run_ranks(1, one_micro_batch_at_a_time, tiny())
    assert len(events) > 4
    assert events == [True, False] * (len(events) // 2)


def step_with_an_advantage_that_overflows(folder):
    learner = learner_for(folder, 1.0)
    before = [parameter.full_tensor() for parameter in learner.sharded.parameters]
    result = step(learner, [Sample(samples(1)[0].trajectory, 3e38), *samples(3)], 100)
    assert result.skipped_updates == 1
    torch.testing.assert_close(
        [parameter.full_tensor() for parameter in learner.sharded.parameters], before, rtol=0, atol=0
    )
    assert math.isfinite(step(learner, samples(3), 100).metrics["grad_norm"])


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(tiny):
    run_ranks(2, step_with_an_advantage_that_overflows, tiny())


def test_schedules():
    def rates(**settings):
        return [OptimSettings(lr=1, **settings).lr_at(step, 6) for step in range(1, 7)]

    assert rates(warmup_steps=2) == [0.5, 1, 1, 1, 1, 1]
    assert rates(warmup_steps=2, schedule="linear", final_lr_fraction=0.2) == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.4])
    assert rates(schedule="cosine")[::3] == pytest.approx([1, 0.5])
    assert rates(warmup_fraction=0.4) == rates(warmup_steps=2)
    assert rates(warmup_steps=10)[-1] == 0.6
