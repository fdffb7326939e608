import math

import numpy as np
import pytest
import torch

from shardwise.rl.algorithms.advantages import ESTIMATORS
from shardwise.rl.algorithms.losses import POLICY_LOSSES, Tokens, kl_to_reference, ppo
from shardwise.rl.algorithms.returns import gae, whitened
from shardwise.rl.algorithms.settings import ADVANTAGES, LOSSES, AlgorithmSettings
from shardwise.rl.algorithms.weighting import overlong_shaping


def advantages(name, rewards, dtype=torch.float32):
    rewards = torch.tensor(rewards, dtype=dtype)
    return ESTIMATORS[name](rewards, torch.full_like(rewards, 3))


def test_the_config_names_every_function():
    assert (tuple(ESTIMATORS), tuple(POLICY_LOSSES)) == (ADVANTAGES, LOSSES)


def test_grpo():
    assert advantages("grpo", [[1.0, 0, 0, 0]])[0].tolist() == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert advantages("grpo", [[3.0], [5.0]]).tolist() == [[0], [0]]


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo", "reinforce++_baseline"])
def test_equal_rewards_give_exactly_no_advantage(name):
    assert not advantages(name, [[0.35] * 8, [0.7] * 8]).any()
    assert not advantages(name, [[0.1] * 3], torch.float64).any()


@pytest.mark.parametrize("lengths", [[0], [1], [3, 0, 5]])
def test_tokens_with_equal_returns_get_no_advantage(lengths):
    rewards = [np.float32(0.35) * (np.arange(length) == length - 1) for length in lengths]
    found = whitened([gae(each, np.zeros_like(each), 1.0, 1.0)[0] for each in rewards])
    assert [each.tolist() for each in found] == [[0] * length for length in lengths]


def test_the_clip_cuts_the_gradient_only_where_the_move_has_paid():
    logprobs, zeros = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_(), torch.zeros(5)
    tokens = Tokens(logprobs, zeros, zeros, torch.tensor([1.0, -1, 1, -1, 2]), zeros.long())
    loss, clipped = ppo(tokens, AlgorithmSettings(clip_high=0.3))
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-1.3, 1.5, -0.5, 0.8, -2.2])
    assert logprobs.grad.tolist() == pytest.approx([0, 1.5, -0.5, 0, -2.2])
    assert clipped.tolist() == [True, False, False, True, False]


def test_kl_is_zero_at_the_reference_and_bounded():
    kl = kl_to_reference(torch.tensor([-1.0, -2.0, -500.0]), torch.tensor([-1.0, -1.0, 0.0]), "k3")
    assert kl.tolist() == pytest.approx([0, math.e - 2, 10])


def test_overlong_shaping_falls_in_a_line():
    assert [overlong_shaping(length, 10, 4, 2.0) for length in (1, 6, 7, 10)] == [0, 0, -0.5, -2]
