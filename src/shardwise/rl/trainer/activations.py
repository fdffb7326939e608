"""Keep less for the backward pass: logits in chunks, and activations on the host."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from shardwise.rl.trainer.settings import OffloadSettings
from shardwise.weights import device

LOGITS_AT_ONCE = 512  # tokens


def scored_in_chunks(score: Callable[..., tuple[Tensor, Tensor]], *by_token: Tensor) -> tuple[Tensor, Tensor]:
    """The log-probabilities and entropies that `score` gives for a few rows of each of `by_token` at a time.

    The last chunk's backward pass comes first, so only the others must be computed again.
    """
    *first, last = zip(*(each.split(LOGITS_AT_ONCE) for each in by_token), strict=True)
    parts = [checkpoint(score, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in first]
    logprobs, entropies = zip(*parts, score(*last), strict=True)
    return torch.cat(logprobs), torch.cat(entropies)


def offloading(offload: OffloadSettings) -> AbstractContextManager[object]:
    """Goes around a forward pass, for `trainer.offload.activations`."""
    return saved_tensors_hooks(_to_host, _from_host) if offload.activations == "host" else nullcontext()


def _to_host(activation: Tensor) -> tuple[torch.device, Tensor]:
    """torch's `save_on_cpu` waits for each copy in 2.11. The copy back is queued behind this one."""
    return activation.device, activation.detach().to(device.HOST, non_blocking=True)


def _from_host(saved: tuple[torch.device, Tensor]) -> Tensor:
    on, activation = saved
    return activation.to(on, non_blocking=True)
