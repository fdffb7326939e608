"""What every model on a trainer rank can do, whatever computes it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from shardwise.errors import InputError, ShardwiseError
from shardwise.rl.algorithms.objective import Objective
from shardwise.rl.trainer.messages import BatchResult, Duty, MicroBatch, Sums
from shardwise.weights.adapters.shard import State
from shardwise.weights.checkpoint.adapter import AdapterFacts

CLIP_EPSILON = 1e-6  # added to a gradient's norm where it is clipped, as torch does


class BatchOutcome(NamedTuple):
    """What came of a micro-batch. It is still on the device, so that the host need not wait for it."""

    logprobs: Tensor | None
    sums: Tensor | None = None  # the fields of `Sums`
    trained: int = 0  # tokens
    computed: int = 0  # tokens, after sharing
    failure: ShardwiseError | None = None  # of the loss; the rank has still joined the others' backward pass
    routing: Tensor | None = None  # as `Replay.tally` gives it


class Holdings(NamedTuple):
    """A model's tensors on one rank, by role, for parking them and for the account of memory."""

    weights: Sequence[Tensor] = ()
    trained: Sequence[Tensor] = ()  # those of the weights that have an optimizer
    gradients: Sequence[Tensor] = ()  # that exist now
    moments: Sequence[Tensor] = ()  # on the device
    offloaded_moments: Sequence[Tensor] = ()
    buffers: Sequence[Tensor] = ()  # through which the offloaded ones stream


class Backend(Protocol):
    """One model on one rank. All ranks make the same calls, with equally many micro-batches."""

    def start(self) -> Duty:
        """Make it ready to run, once it has its weights."""

    def forward(self, micro_batches: Sequence[MicroBatch]) -> list[Tensor]:
        """For each micro-batch, its trained tokens' log-probabilities, or their values. The gradient stays."""

    def forward_backward(self, micro_batches: Sequence[MicroBatch], loss: Objective) -> list[BatchOutcome]:
        """Add the gradient of the loss to what is there."""

    def optim_step(self, lr: float) -> float:
        """Clip and apply the gradient, unless it is not finite, and clear it. Returns its norm before clipping."""

    def state(self) -> State:
        """The weights under their logical names, for syncs and checkpoints."""

    def holdings(self) -> Holdings:
        """The memory that it has of its own."""


class Learner(Backend, Protocol):
    """A back end that is trained, and so is also saved and restored. It is built without its weights."""

    @property
    def optimizer(self) -> Any:
        """As `shardwise.save` takes it, beside `state()`."""

    @property
    def compute_dtype(self) -> torch.dtype:
        """That of its passes."""

    @property
    def adapter_facts(self) -> AdapterFacts | None:
        """What describes its LoRA adapters, if it trains any."""

    def load(self) -> None:
        """Fill it from the model's files."""

    def load_reference(self) -> Backend:
        """The model as it was before any training."""

    def drop_gradient(self) -> None:
        """Forget what has accumulated since the last `optim_step`."""

    def staged_dtypes(self) -> dict[str, torch.dtype]:
        """For each trained tensor of `state()`, the dtype in which the model computes with it, and so publishes it."""

    def count_image_tokens(self, image: bytes) -> int:
        """How many tokens stand for an image."""

    def sketch_gradient(self) -> list[float]:
        """Clear the gradient, and give a few numbers of it that no layout changes."""

    def sketch_weights(self) -> list[float]:
        """A few numbers of the trained weights that no layout changes."""


class ReadOnly:
    """What a frozen back end answers when it is asked to learn."""

    def forward_backward(self, micro_batches: Sequence[MicroBatch], loss: Objective) -> list[BatchOutcome]:
        raise InputError("this model is frozen, so it has no gradient")

    def optim_step(self, lr: float) -> float:
        raise InputError("this model is frozen, so it has no optimizer")


def on_the_host(outcomes: Sequence[BatchOutcome]) -> list[BatchResult]:
    """The results of a pass, fetched all together. If a loss failed, its error is raised."""
    for outcome in outcomes:
        if outcome.failure:
            raise outcome.failure
    tensors = [each for outcome in outcomes for each in (outcome.sums, outcome.logprobs, outcome.routing)]
    flat = [tensor.flatten() for tensor in tensors if tensor is not None]
    fetched = iter(torch.cat(flat).cpu().split([len(tensor) for tensor in flat]))
    results = []
    for outcome in outcomes:
        sums = Sums() if outcome.sums is None else Sums(*next(fetched).tolist())
        logprobs = None if outcome.logprobs is None else next(fetched).numpy()
        routing = None if outcome.routing is None else next(fetched).view(outcome.routing.shape).numpy()
        results.append(BatchResult(sums, outcome.trained, outcome.computed, logprobs, routing))
    return results
