import math

import pytest
import torch

from shardwise.rl.advantages import group_advantages
from shardwise.rl.losses import clipped_policy_loss, kl_to_reference


def test_advantages():
    assert group_advantages(torch.tensor([[1.0, 0, 0, 0]]))[0].tolist() == pytest.approx(
        [1.5, -0.5, -0.5, -0.5], abs=1e-5
    )
    assert not group_advantages(torch.tensor([[0.35] * 8, [0.7] * 8])).any()
    assert not group_advantages(torch.tensor([[0.1] * 3], dtype=torch.float64)).any()
    assert group_advantages(torch.tensor([[3.0], [5.0]])).tolist() == [[0], [0]]


def test_the_clip_cuts_the_gradient_only_where_the_move_has_paid():
    logprobs = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    loss, clipped = clipped_policy_loss(logprobs, torch.zeros(5), torch.tensor([1.0, -1, 1, -1, 2]), 0.2, 0.3)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-1.3, 1.5, -0.5, 0.8, -2.2])
    assert logprobs.grad.tolist() == pytest.approx([0, 1.5, -0.5, 0, -2.2])
    assert clipped.tolist() == [True, False, False, True, False]


def test_kl_is_zero_at_the_reference_and_bounded():
    kl = kl_to_reference(torch.tensor([-1.0, -2.0, -500.0]), torch.tensor([-1.0, -1.0, 0.0]))
    assert kl.tolist() == pytest.approx([0, math.e - 2, 10])
