"""Losses per token. The caller sums them, and divides by a count taken before the batch was split."""

import torch

_LARGEST_LOG_RATIO = 20.0
_LARGEST_KL = 10.0


def clipped_policy_loss(
    logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor, low: float, high: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """PPO's loss, and where the clip cut off the gradient."""
    ratio = (logprobs - old_logprobs).clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO).exp()
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    return torch.maximum(plain, clipped), clipped > plain


def kl_to_reference(logprobs: torch.Tensor, reference_logprobs: torch.Tensor) -> torch.Tensor:
    """The k3 estimator, which is never negative."""
    difference = (reference_logprobs - logprobs).clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
    return (difference.expm1() - difference).clamp(max=_LARGEST_KL)
