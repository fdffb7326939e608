"""From logits to the chosen tokens' log-probabilities and the entropies, keeping nothing wide but the logits."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from shardwise.rl.algorithms.distribution import Distribution, log_distribution
from shardwise.rl.algorithms.nucleus import restrict
from shardwise.weights import device
from shardwise.weights.device import kernels, shortcuts

ROWS_IN_FP32 = 64  # at once, on the plain path, which holds a few such tensors


def score(
    logits: Tensor, targets: Tensor, distribution: Distribution, *, fused: bool, nuclei: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """For logits of [tokens, ids], each target's log-probability and the entropy at its place. Both have gradients.

    With `nuclei`, the table that `restrict` takes, both are of the distribution within each token's nucleus.
    """
    if nuclei is not None:
        logits = restrict(logits, targets, nuclei, distribution)
    function: Any = _FusedScores if fused and len(logits) else _PlainScores
    scores: tuple[Tensor, Tensor] = function.apply(logits.contiguous(), targets, distribution)
    return scores


def can_fuse(on: torch.device, dtype: torch.dtype) -> bool:
    """Whether this device has the fused kernels, and they pass a trial."""
    if not kernels.available(on):
        return False

    def values_and_gradient(*, fused: bool) -> list[Tensor]:
        logits, weights = shortcuts.random_tensors([(5, 9008), (2, 5)], on, dtype)
        logits = (3 * logits).requires_grad_()
        targets = torch.tensor([0, 4095, 4096, 8998, 17], device=on)
        with torch.enable_grad():
            scores = score(logits, targets, Distribution(0.7, 8999, (3, 5000)), fused=fused)
            return [*scores, *torch.autograd.grad(scores, logits, tuple(weights.float()))]

    fast, plain = partial(values_and_gradient, fused=True), partial(values_and_gradient, fused=False)
    return shortcuts.passes("the fused kernel for log-probabilities", fast, plain, shortcuts.rounding(dtype))


class _PlainScores(torch.autograd.Function):
    """Autograd would keep the whole distribution in fp32. This computes it again, a few rows at a time."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, distribution: Distribution) -> tuple[Tensor, Tensor]:
        chosen, entropies = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
        for rows in _blocks(len(logits)):
            logprobs = log_distribution(logits[rows], *distribution)
            chosen[rows] = logprobs.gather(1, targets[rows, None])[:, 0]
            entropies[rows] = -logprobs.exp().mul_(logprobs).sum(1)
            del logprobs
        context.save_for_backward(logits, targets)
        context.distribution = distribution
        context.set_materialize_grads(False)
        return chosen, entropies

    @staticmethod
    def backward(context: Any, of_chosen: Tensor | None, of_entropies: Tensor | None) -> tuple[Tensor, None, None]:
        logits, targets = context.saved_tensors
        result = torch.empty_like(logits)
        for rows in _blocks(len(logits)):
            block = logits[rows].detach().requires_grad_()
            with torch.enable_grad():
                logprobs = log_distribution(block, *context.distribution)
                outputs, gradients = [], []
                if of_entropies is not None:
                    outputs.append(-torch.linalg.vecdot(logprobs.exp(), logprobs))
                    gradients.append(of_entropies[rows])
                if of_chosen is not None:
                    outputs.append(logprobs.gather(1, targets[rows, None])[:, 0])
                    gradients.append(of_chosen[rows])
            del logprobs
            (result[rows],) = torch.autograd.grad(outputs, block, gradients)
        return result, None, None


class _FusedScores(torch.autograd.Function):
    """One pass over the logits in each direction, in their own dtype."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, distribution: Distribution) -> tuple[Tensor, Tensor]:
        context.temperature = distribution.temperature or 1.0
        context.allowed = _allowed(logits.shape[1], distribution, logits.device)
        normalisers, entropies = kernels.summarise_logits(logits, context.allowed, context.temperature)
        context.save_for_backward(logits, targets, normalisers, entropies)
        scaled = logits.gather(1, targets[:, None])[:, 0].float() / context.temperature
        return scaled - normalisers, entropies

    @staticmethod
    def backward(context: Any, of_chosen: Tensor, of_entropies: Tensor) -> tuple[Tensor, None, None]:
        logits, targets, normalisers, entropies = context.saved_tensors
        result = kernels.gradient_of_logits(
            logits, context.allowed, context.temperature, targets, (normalisers, entropies), (of_chosen, of_entropies)
        )
        return result, None, None


def _blocks(rows: int) -> Iterator[slice]:
    return (slice(start, start + ROWS_IN_FP32) for start in range(0, rows, ROWS_IN_FP32))


@cache
def _allowed(ids: int, distribution: Distribution, on: torch.device) -> Tensor:
    """For each id, 1 if it can be drawn."""
    allowed = torch.arange(ids) < distribution.vocabulary
    for token in distribution.banned:
        allowed[token] = False
    return device.upload(allowed.to(torch.int8), on)
