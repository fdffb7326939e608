"""From rewards to advantages. Each function takes rewards and response lengths, with a row for each group."""

from collections.abc import Callable

import torch
from torch import Tensor

Estimator = Callable[[Tensor, Tensor], Tensor]


def dr_grpo(rewards: Tensor, lengths: Tensor) -> Tensor:
    """Each reward less its group's mean. A flat group gives exactly 0, however its mean rounds."""
    flat = rewards.amax(1, keepdim=True) == rewards.amin(1, keepdim=True)
    return (rewards - rewards.mean(1, keepdim=True)).masked_fill(flat, 0)


def grpo(rewards: Tensor, lengths: Tensor) -> Tensor:
    centred = dr_grpo(rewards, lengths)
    return centred / (rewards.std(1, keepdim=True) + 1e-6) if rewards.shape[1] > 1 else centred


def rloo(rewards: Tensor, lengths: Tensor) -> Tensor:
    """Each reward less the mean of the others. A group of one has no baseline."""
    n = rewards.shape[1]
    return dr_grpo(rewards, lengths) * n / (n - 1) if n > 1 else rewards


def reinforce(rewards: Tensor, lengths: Tensor) -> Tensor:
    return rewards


def reinforce_plus_plus(rewards: Tensor, lengths: Tensor) -> Tensor:
    """Whitened over the response tokens of the whole step."""
    if rewards.max() == rewards.min():
        return torch.zeros_like(rewards)
    centred = rewards - (rewards * lengths).sum() / lengths.sum()
    return centred * ((centred.square() * lengths).sum() / (lengths.sum() - 1) + 1e-8).rsqrt()


def reinforce_plus_plus_baseline(rewards: Tensor, lengths: Tensor) -> Tensor:
    return reinforce_plus_plus(dr_grpo(rewards, lengths) if rewards.shape[1] > 1 else rewards, lengths)


ESTIMATORS: dict[str, Estimator] = {
    "grpo": grpo,
    "dr_grpo": dr_grpo,
    "rloo": rloo,
    "reinforce": reinforce,
    "reinforce++": reinforce_plus_plus,
    "reinforce++_baseline": reinforce_plus_plus_baseline,
    "gae": reinforce,  # its baseline is the critic's, token by token
}
