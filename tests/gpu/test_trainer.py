"""The trainer's computation on this machine's accelerator. Without one, the same tests rehearse on the CPU."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

from shardwise.rl.algorithms import scores
from shardwise.rl.algorithms.settings import AlgorithmSettings
from shardwise.rl.model import attention
from shardwise.rl.model.attention_rule import AttentionRule
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.packing import Line, pack
from shardwise.rl.trainer.settings import OffloadSettings
from shardwise.weights import device
from shardwise.weights.device import graphs, kernels, shortcuts
from tests.trainer import test_learner
from tests.trainer.test_learner import GRPO, plain_gradient, samples, step

BATCH = samples(12, lengths=(20, 60))


@pytest.fixture
def on():
    return device.select(0)


@pytest.fixture
def one_rank(on):
    dist.init_process_group(device.collective_backend(on), store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def error(found, wanted):
    return ((found.detach().cpu().double() - wanted).norm() / wanted.norm()).item()


def learner_for(folder, dtype, algorithm=GRPO, **trainer):
    return test_learner.learner_for(folder, algorithm=algorithm, dtype=dtype, **trainer)


def gradient_of(learner, tokens=300):
    """Of a step that leaves the weights as they are, as one vector in the order of the names."""
    seen = {}
    learner.optimizer.step = lambda: seen.update(learner.gradient())
    step(learner, BATCH, tokens)
    return torch.cat([seen[name].flatten() for name in sorted(seen)]).cpu()


@pytest.mark.parametrize("shares", [True, False])
def test_packed_attention_with_grouped_heads_is_that_of_each_line_alone(on, shares):
    prompt = tuple(range(130))
    lines = [(*prompt[: 130 * shares], *[mark] * length) for mark, length in ((200, 1), (201, 170), (202, 45))]
    row = pack([Line((), as_ids(tokens)) for tokens in (*lines, (300,) * 33)])
    shapes = [(1, heads, len(row.tokens), 128) for heads in (12, 2, 2)]
    *inputs, weights = shortcuts.random_tensors([*shapes, (1, len(row.tokens), 12, 128)], on, torch.bfloat16)
    exact = [each.cpu().double().requires_grad_() for each in inputs]

    output = attention.RowAttention(row, on)(*(each.requires_grad_() for each in inputs), AttentionRule(0.1))
    found = [output, *torch.autograd.grad(output, inputs, weights)]
    parts = []
    for run in row.runs:
        own = (each[:, :, row.paths[run.line]] for each in exact)
        parts.append(scaled_dot_product_attention(*own, is_causal=True, scale=0.1, enable_gqa=True)[:, :, run.shared :])
    output = torch.cat(parts, 2).transpose(1, 2)
    wanted = [output.detach(), *torch.autograd.grad(output, exact, weights.cpu().double())]
    assert max(map(error, found, wanted)) < 0.02
    assert attention.uses_kernel(on, torch.bfloat16, 12, 2, 128) == kernels.available(on)


def test_log_probabilities_over_a_real_vocabulary(on):
    logits, weights = shortcuts.random_tensors([(6, 151_936), (2, 6)], on, torch.bfloat16)
    logits, weights = (4 * logits).requires_grad_(), weights.float()
    targets, exact = (
        torch.tensor([0, 1, 4096, 77_777, 151_000, 151_664]),
        logits.detach().cpu().double().requires_grad_(),
    )
    fused = scores.can_fuse(on, torch.bfloat16)
    found = scores.score(logits, targets.to(on), scores.Distribution(0.7, 151_665, ()), fused=fused)
    categorical = torch.distributions.Categorical(logits=exact[:, :151_665] / 0.7)
    wanted = categorical.log_prob(targets), categorical.entropy()
    (gradient,) = torch.autograd.grad(found, logits, tuple(weights))
    assert max(map(error, found, wanted)) < 1e-4
    assert error(gradient, torch.autograd.grad(wanted, exact, tuple(weights.cpu().double()))[0]) < 0.01
    assert fused == kernels.available(on)


@pytest.mark.parametrize(
    ("dtype", "activations", "tolerance"),
    [("float32", "none", 1e-3), ("bfloat16", "none", 0.05), ("bfloat16", "host", 0.05)],
)
def test_the_shortcuts_stay_on_and_the_gradient_is_the_plain_one(
    tiny, on, one_rank, dtype, activations, tolerance, caplog
):
    algorithm = AlgorithmSettings(entropy_coef=0.1)
    learner = learner_for(tiny("qwen2"), dtype, algorithm, offload=OffloadSettings(activations=activations))
    wanted = plain_gradient(tiny("qwen2"), BATCH, algorithm.entropy_coef)
    assert error(gradient_of(learner), torch.cat([wanted[name].flatten() for name in sorted(wanted)])) < tolerance
    forward, available = learner.sharded.forward, kernels.available(on)
    assert (forward.obstacle, forward.fuses_scores, forward.fused_norms) == (None, available, 5 * available)
    assert "going on without" not in caplog.text


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("gemma3_text", {}),
        ("gemma2", {}),
        ("gpt_oss", {"num_experts_per_tok": 3}),  # all of them, or rounding would choose others
        ("qwen3_5_text", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
    ],
)
def test_hybrids_keep_their_kernels_and_have_the_plain_gradient(tiny, on, one_rank, architecture, changes, caplog):
    """A recurrent model has its kernels only where flash-linear-attention and causal-conv1d are installed."""
    folder = tiny(architecture, **changes)
    learner, wanted = learner_for(folder, "bfloat16"), plain_gradient(folder, BATCH, 0.0)
    assert error(gradient_of(learner), torch.cat([wanted[name].flatten() for name in sorted(wanted)])) < 0.1
    assert learner.sharded.forward.obstacle is None
    assert [each for each in caplog.messages if "going on without" in each and "No module named" not in each] == []


def test_the_host_does_not_wait_for_the_device_between_micro_batches(tiny, on, one_rank):
    algorithm = AlgorithmSettings(loss="gspo", kl_coef=0.1, importance="sequence", epochs=2)
    learner = learner_for(tiny("qwen2"), "auto", algorithm)
    step(learner, BATCH, 150)  # kernels are compiled, and constants are copied

    def without_waiting(method):
        def call(*arguments, **options):
            with graphs.refusing_to_wait(on):
                return method(*arguments, **options)

        return mock.Mock(side_effect=call)

    policy, reference = learner.backend, learner.reference
    policy.forward_backward, reference.forward = map(without_waiting, (policy.forward_backward, reference.forward))
    assert step(learner, BATCH, 150).skipped_updates == 0
    assert len(policy.forward_backward.call_args.args[0]) > 3


def test_shared_prompts_repeat_bit_for_bit_under_deterministic_algorithms(tiny, on, one_rank, caplog):
    device.make_deterministic()
    try:
        learner = learner_for(tiny("qwen2"), "auto")
        first, *others = (gradient_of(learner, 2000) for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first, each) for each in others)
    assert "going on without" not in caplog.text
