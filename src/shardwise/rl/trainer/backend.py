"""What every model on a trainer rank can do, whatever computes it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.rl.algorithms.objective import Objective
from shardwise.rl.trainer.messages import BatchResult, MicroBatch, Sums
from shardwise.weights.adapters.shard import State

POLICY, REFERENCE = "policy", "reference"


class BatchOutcome(NamedTuple):
    """What came of a micro-batch. It is still on the device, so that the host need not wait for it."""

    logprobs: Tensor | None
    sums: Tensor | None = None  # the fields of `Sums`
    trained: int = 0  # tokens
    computed: int = 0  # tokens, after sharing
    failure: ShardwiseError | None = None  # of the loss; the rank has still joined the others' backward pass


class Backend(Protocol):
    """One model on one rank. All ranks make the same calls, with equally many micro-batches."""

    def forward(self, micro_batches: Sequence[MicroBatch]) -> list[Tensor]:
        """For each micro-batch, the log-probabilities of its trained tokens. The gradient stays as it is."""

    def forward_backward(self, micro_batches: Sequence[MicroBatch], loss: Objective) -> list[BatchOutcome]:
        """Add the gradient of the loss to what is there."""

    def optim_step(self, lr: float) -> float:
        """Clip and apply the gradient, unless it is not finite, and clear it. Returns its norm before clipping."""

    def state(self) -> State:
        """The weights under their logical names, for syncs and checkpoints."""


def on_the_host(outcomes: Sequence[BatchOutcome]) -> list[BatchResult]:
    """The results of a pass, fetched all together. If a loss failed, its error is raised."""
    for outcome in outcomes:
        if outcome.failure:
            raise outcome.failure
    tensors = [tensor for each in outcomes for tensor in (each.sums, each.logprobs) if tensor is not None]
    fetched = iter(torch.cat(tensors).cpu().split([len(tensor) for tensor in tensors]))
    results = []
    for outcome in outcomes:
        sums = Sums() if outcome.sums is None else Sums(*next(fetched).tolist())
        logprobs = None if outcome.logprobs is None else next(fetched).numpy()
        results.append(BatchResult(sums, outcome.trained, outcome.computed, logprobs))
    return results
