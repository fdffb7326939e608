"""From a micro-batch of samples to the log-probabilities of their responses."""

from typing import Any, NamedTuple

import torch

from shardwise.data.batching import MicroBatch
from shardwise.rl.distribution import log_distribution


class Batch(NamedTuple):
    """Rows are padded on the right, which a causal model never looks at. The other tensors are per trained token."""

    input_ids: torch.Tensor
    positions: torch.Tensor  # in the flattened rows, of the token before each
    targets: torch.Tensor
    advantages: torch.Tensor
    rollout_logprobs: torch.Tensor


def collate(samples: MicroBatch) -> Batch:
    """On the host. With no samples it is one token and nothing to train, so the rank still joins the collectives."""
    width = max((len(sample.rollout) for sample in samples), default=1)
    input_ids = torch.zeros(max(1, len(samples)), width, dtype=torch.int64)
    positions, advantages, logprobs = [], [], []
    for row, sample in enumerate(samples):
        rollout = sample.rollout
        input_ids[row, : len(rollout)] = torch.tensor(rollout.prompt + rollout.response)
        trained = [index for index, counts in enumerate(rollout.loss_mask) if counts]
        positions += [row * width + len(rollout.prompt) - 1 + index for index in trained]
        advantages += [sample.advantage] * len(trained)
        logprobs += [rollout.logprobs[index] for index in trained]
    where = torch.tensor(positions, dtype=torch.int64)
    return Batch(input_ids, where, input_ids.view(-1)[where + 1], torch.tensor(advantages), torch.tensor(logprobs))


def to_device(batch: Batch, on: torch.device) -> Batch:
    """The only way that samples reach the device, one micro-batch at a time."""
    return Batch(*(tensor.to(on, non_blocking=True) for tensor in batch))


def token_logprobs(model: Any, batch: Batch, temperature: float, vocabulary: int) -> torch.Tensor:
    # Cutting the head's input, and not calling the head ourselves, keeps whatever the model does to its logits.
    def only_trained(head: object, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        return inputs[0].flatten(0, 1)[batch.positions].unsqueeze(0)

    with model.get_output_embeddings().register_forward_pre_hook(only_trained):
        logits = model(input_ids=batch.input_ids, use_cache=False).logits[0]
    return log_distribution(logits, temperature, vocabulary).gather(1, batch.targets.unsqueeze(1)).squeeze(1)
