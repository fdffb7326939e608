"""The one definition of the policy's distribution, for the generator and the trainer alike."""

import torch


def log_distribution(logits: torch.Tensor, temperature: float, vocabulary: int) -> torch.Tensor:
    """In fp32, over the tokenizer's ids only: many models have spare rows that decode to nothing."""
    logits = logits[..., :vocabulary].float()
    return (logits if temperature in (0, 1) else logits / temperature).log_softmax(-1)
