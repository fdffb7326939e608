import torch

_EPSILON = 1e-6


def group_advantages(rewards: torch.Tensor) -> torch.Tensor:
    """GRPO: each reward against its group, which is one row. A flat group, or a group of one, gives exactly 0."""
    rewards = rewards.double()
    if rewards.shape[1] == 1:
        return torch.zeros_like(rewards)
    scaled = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + _EPSILON)
    return scaled.masked_fill(rewards.amax(1, keepdim=True) == rewards.amin(1, keepdim=True), 0)
