"""The one definition of the policy's distribution, for the generator and the trainer alike."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

_IMPOSSIBLE = -1e30  # finite, so that it adds 0 and not NaN to an entropy


class Distribution(NamedTuple):
    """The arguments of `log_distribution`."""

    temperature: float
    vocabulary: int
    banned: tuple[int, ...]


MODELS_OWN = Distribution(1.0, 2**31 - 1, ())
"""All of a model's logits as they are, as in transformers' own loss."""


def log_distribution(
    logits: torch.Tensor, temperature: float, vocabulary: int, banned: Sequence[int] = ()
) -> torch.Tensor:
    """In fp32, over the tokenizer's ids only: many models have spare rows that decode to nothing."""
    logits = logits[..., :vocabulary].to(torch.float32, copy=bool(banned))
    if temperature not in (0, 1):
        logits = logits / temperature
    for token in banned:  # they are few, and a tensor of them would have to be copied to the device
        logits[..., token].fill_(_IMPOSSIBLE)
    return logits.log_softmax(-1)
