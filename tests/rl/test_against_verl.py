"""Values and gradients agree with verl's `core_algos`."""

import numpy as np
import pytest
import torch

from shardwise.rl.algorithms.advantages import ESTIMATORS
from shardwise.rl.algorithms.losses import POLICY_LOSSES, Tokens, importance_weights, kl_to_reference, value_loss
from shardwise.rl.algorithms.returns import gae, whitened
from shardwise.rl.algorithms.settings import Aggregation, AlgorithmSettings
from shardwise.rl.algorithms.weighting import token_weights
from shardwise.rl.rewards.verl import by_data_source
from tests.support import real_verl

GROUPS, N, WIDTH = 3, 4, 7


@pytest.fixture(scope="module")
def theirs():
    return real_verl.module("trainer.ppo.core_algos")


def drawn(*shape, seed):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


LENGTHS = torch.tensor([1, 7, 3, 4, 2, 2, 6, 5, 7, 1, 3, 6])
MASK = torch.arange(WIDTH) < LENGTHS[:, None]
OLD = -drawn(GROUPS * N, WIDTH, seed=1).abs()
ROLLOUT, ADVANTAGES = OLD + 0.5 * drawn(*OLD.shape, seed=2), drawn(GROUPS * N, 1, seed=3).expand(OLD.shape)


def fresh_logprobs():
    return (OLD + 0.8 * drawn(*OLD.shape, seed=4)).requires_grad_()


def as_tokens(logprobs):
    return Tokens(logprobs[MASK], OLD[MASK], ROLLOUT[MASK], ADVANTAGES[MASK], MASK.nonzero()[:, 0])


def assert_same_with_gradient(ours, expected, logprobs):
    torch.testing.assert_close(ours, expected, rtol=1e-6, atol=1e-9)
    gradients = [torch.autograd.grad(each.sum(), logprobs)[0] for each in (ours, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=1e-9)
    assert gradients[0].any()


@pytest.mark.parametrize(
    ("ours", "name", "options"),
    [
        ("grpo", "grpo", {}),
        ("dr_grpo", "grpo", {"norm_adv_by_std_in_grpo": False}),
        ("rloo", "rloo", {}),
        ("reinforce++", "reinforce_plus_plus", {}),
        ("reinforce++_baseline", "reinforce_plus_plus_baseline", {}),
    ],
)
def test_advantages(theirs, ours, name, options):
    rewards, by_token = drawn(GROUPS, N, seed=0), torch.zeros_like(OLD)
    by_token[range(GROUPS * N), LENGTHS - 1] = rewards.flatten()
    expected, _ = theirs.get_adv_estimator_fn(name)(
        token_level_rewards=by_token,
        response_mask=MASK.double(),
        index=np.repeat(np.arange(GROUPS), N),
        config=real_verl.module("trainer.config").AlgoConfig(gamma=1.0),
        **options,
    )
    found = ESTIMATORS[ours](rewards, LENGTHS.view(GROUPS, N).double())
    torch.testing.assert_close(found.view(-1, 1) * MASK, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("aggregation", Aggregation.__args__)
@pytest.mark.parametrize(("ours", "name"), [("ppo", "vanilla"), ("gspo", "gspo"), ("cispo", "cispo")])
def test_losses(theirs, ours, name, aggregation):
    config = real_verl.module("workers.config").ActorConfig(
        strategy="fsdp", rollout_n=N, ppo_micro_batch_size_per_gpu=1, clip_ratio_low=0.15, clip_ratio_high=0.28
    )
    logprobs, settings = fresh_logprobs(), AlgorithmSettings(clip_low=0.15, clip_high=0.28, dual_clip=3.0)
    expected, figures = theirs.get_policy_loss_fn(name)(OLD, logprobs, ADVANTAGES, MASK, aggregation, config)
    losses, clipped = POLICY_LOSSES[ours](tokens := as_tokens(logprobs), settings)
    weights = torch.tensor(token_weights(aggregation, LENGTHS.tolist(), WIDTH), dtype=torch.float64)
    assert_same_with_gradient(weights[tokens.sample] @ losses, expected, logprobs)
    assert 0 < clipped.double().mean() == pytest.approx(figures["actor/pg_clipfrac"])


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3", "abs", "k1+", "k3+"])
def test_kl(theirs, estimator):
    logprobs, reference = fresh_logprobs(), OLD * 4
    expected = theirs.kl_penalty(logprobs, reference, estimator)
    assert_same_with_gradient(kl_to_reference(logprobs, reference, estimator), expected, logprobs)


@pytest.mark.parametrize(("gamma", "lam"), [(1.0, 1.0), (0.9, 0.7), (1.0, 0.0), (0.0, 1.0)])
def test_gae_passes_over_tokens_that_were_not_sampled(theirs, gamma, lam):
    mask = MASK & (torch.arange(WIDTH) != 2)
    rewards, values = drawn(*OLD.shape, seed=5) * mask, drawn(*OLD.shape, seed=6)
    expected = theirs.compute_gae_advantage_return(rewards, values, mask.double(), gamma, lam)
    rows = [gae(rewards[at][own].numpy(), values[at][own].numpy(), gamma, lam) for at, own in enumerate(mask)]
    advantages, returns = zip(*rows, strict=True)
    for found, wanted in zip((whitened(advantages), returns), expected, strict=True):
        np.testing.assert_allclose(np.concatenate(found), wanted[mask], atol=1e-5)


@pytest.mark.parametrize("aggregation", Aggregation.__args__)
def test_the_value_loss(theirs, aggregation):
    values, returns = fresh_logprobs(), ROLLOUT
    expected, clip_fraction = theirs.compute_value_loss(values, returns, OLD, MASK, 0.3, aggregation)
    losses, clipped = value_loss(values[MASK], returns[MASK], OLD[MASK], 0.3)
    weights = torch.tensor(token_weights(aggregation, LENGTHS.tolist(), WIDTH), dtype=torch.float64)
    assert_same_with_gradient(weights[MASK.nonzero()[:, 0]] @ losses, expected, values)
    assert 0 < clipped.double().mean() == pytest.approx(clip_fraction.item())


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(("threshold", "floor"), [(1.5, None), ("0.6_1.5", 0.6)])
def test_importance_weights(level, threshold, floor):
    compute = real_verl.module("trainer.ppo.rollout_corr_helper").compute_rollout_correction_weights
    expected, _ = compute(OLD - ROLLOUT, MASK.double(), level, threshold)
    settings = AlgorithmSettings(importance=level, importance_cap=1.5, importance_floor=floor)
    torch.testing.assert_close(importance_weights(as_tokens(OLD), settings), expected[MASK])


@pytest.mark.parametrize(
    "text", ["#### 18", "#### 18 eggs", "#### 1,8", "#### 18.", "####18", "#### $18", "#### 3 #### 18", "18", "x" * 400]
)
@pytest.mark.parametrize("tail", ["", " " * 300])
def test_the_gsm8k_scorer(text, tail):
    expected = real_verl.module("utils.reward_score.gsm8k").compute_score(text + tail, "18")
    assert by_data_source("openai/gsm8k", text + tail, "18", {}) == expected
