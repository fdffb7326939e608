"""Losses per token. The caller weighs and sums them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.rl.algorithms.settings import AlgorithmSettings, KLEstimator

_LARGEST_LOG_RATIO = 20.0
_LARGEST_SEQUENCE_LOG_RATIO = 10.0
_LARGEST_KL = 10.0


class Tokens(NamedTuple):
    """The trained tokens of whole datums, one entry each. A datum's further columns are attributes too."""

    logprobs: Tensor  # with a gradient
    old_logprobs: Tensor  # from the weights at the start of the step
    rollout_logprobs: Tensor  # from the generator
    advantages: Tensor
    sample: Tensor  # which datum of the micro-batch it belongs to
    ids: Tensor | None = None
    entropy: Tensor | None = None  # of the distribution at its place, with a gradient
    columns: Mapping[str, Tensor] = {}  # all that every datum has, `weights` among them

    def __getattr__(self, name: str) -> Tensor:
        if name not in self.columns:
            raise AttributeError(f"not every datum has the column {name}", name=name, obj=self)
        return self.columns[name]

    def sample_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its datum."""
        return values.new_zeros(len(values)).index_add(0, self.sample, values)[self.sample]


PolicyLoss = Callable[[Tokens, AlgorithmSettings], Tensor | tuple[Tensor, Tensor]]
"""Gives each token's loss, and perhaps whether it was clipped."""


def ppo(tokens: Tokens, settings: AlgorithmSettings) -> tuple[Tensor, Tensor]:
    loss, clipped = _clipped(_ratio(tokens.logprobs - tokens.old_logprobs), tokens.advantages, settings)
    if settings.dual_clip:
        loss = torch.where(tokens.advantages < 0, torch.minimum(loss, -tokens.advantages * settings.dual_clip), loss)
    return loss, clipped


def gspo(tokens: Tokens, settings: AlgorithmSettings) -> tuple[Tensor, Tensor]:
    """Every token has its sample's ratio, the geometric mean, and its own gradient."""
    differences = (tokens.logprobs - tokens.old_logprobs).detach()
    mean = tokens.sample_sum(differences) / tokens.sample_sum(torch.ones_like(differences))
    log_ratio = (tokens.logprobs - tokens.logprobs.detach() + mean).clamp(max=_LARGEST_SEQUENCE_LOG_RATIO)
    return _clipped(log_ratio.exp(), tokens.advantages, settings)


def cispo(tokens: Tokens, settings: AlgorithmSettings) -> tuple[Tensor, Tensor]:
    """The ratio is a constant weight, so a clipped token keeps a gradient."""
    ratio = _ratio(tokens.logprobs - tokens.old_logprobs).detach()
    weight = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    return -weight * tokens.advantages * tokens.logprobs, weight != ratio


POLICY_LOSSES: dict[str, PolicyLoss] = {"ppo": ppo, "gspo": gspo, "cispo": cispo}


def value_loss(values: Tensor, returns: Tensor, old_values: Tensor, clip: float | None) -> tuple[Tensor, Tensor]:
    """Half the squared error, and whether it was clipped: a value gains nothing beyond `clip` from its old one."""
    plain = (values - returns).square()
    clipped = plain if clip is None else (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.maximum(plain, clipped) / 2, clipped > plain


def importance_weights(tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
    """They correct for samples from older weights, or from an engine that rounds differently."""
    differences = tokens.old_logprobs - tokens.rollout_logprobs
    weights = _ratio(tokens.sample_sum(differences) if settings.importance == "sequence" else differences)
    if settings.importance_floor is None:
        return weights.clamp(max=settings.importance_cap)
    return weights * ((weights >= settings.importance_floor) & (weights <= settings.importance_cap))


def kl_to_reference(logprobs: Tensor, reference_logprobs: Tensor, estimator: KLEstimator) -> Tensor:
    difference = logprobs - reference_logprobs
    k2 = difference.square() / 2
    if estimator.startswith("k3"):
        bounded = (-difference).clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
        value = (bounded.expm1() - bounded).clamp(max=_LARGEST_KL)
    else:
        value = {"k1": difference, "k2": k2, "abs": difference.abs()}[estimator.rstrip("+")]
    return k2 - k2.detach() + value.detach() if estimator.endswith("+") else value


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO).exp()


def _clipped(ratio: Tensor, advantages: Tensor, settings: AlgorithmSettings) -> tuple[Tensor, Tensor]:
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    return torch.maximum(plain, clipped), clipped > plain
