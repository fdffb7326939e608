"""From a micro-batch of samples to the log-probabilities of their responses."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shardwise.adapters.module import reshard
from shardwise.data.batching import MicroBatch
from shardwise.data.packing import Line, pack
from shardwise.data.rollout import Sampling
from shardwise.errors import InputError
from shardwise.model import packed
from shardwise.model.attention import RowAttention
from shardwise.model.vision import Vision
from shardwise.rl.distribution import log_distribution

LOGITS_AT_ONCE = 512  # tokens

log = logging.getLogger(__name__)


class Batch(NamedTuple):
    """On the device. All but `inputs` has an entry for each trained token."""

    inputs: dict[str, Any]
    positions: Tensor  # among the flattened inputs, of the token before it
    targets: Tensor
    sample: Tensor
    advantages: Tensor
    weights: Tensor
    rollout_logprobs: Tensor


class Forward:
    def __init__(self, model: Any, on: torch.device, dtype: torch.dtype, vision: Vision, *, packing: bool) -> None:
        """It runs the model, which must have its weights, on every rank."""
        self._model, self._on, self._vision = model, on, vision
        self._after_head = _learn_what_follows_the_head(model, on)
        self.obstacle = packed.switch_on(model, on, dtype) if packing else "model.packing is off"

    def collate(self, samples: MicroBatch, images: Mapping[str, bytes]) -> Batch:
        """With no samples it is one token and nothing to train, so the rank still joins the collectives."""
        lines = [Line.of(sample.rollout) for sample in samples] or [Line((), (0,), 1)]
        inputs: dict[str, Any]
        if self.obstacle is None:
            row = pack(lines)
            inputs, _ = packed.inputs_for(self._model, row, self._on, self._vision, images)
            inputs, paths = inputs | packed.attending(RowAttention(row, self._on)), row.paths
        elif images:
            raise InputError(f"images need packed sequences, which this model cannot take: {self.obstacle}")
        else:  # padded on the right, where a causal model never looks
            width = max(len(line.tokens) for line in lines)
            rows = torch.tensor([line.tokens + (0,) * (width - len(line.tokens)) for line in lines])
            inputs = {"input_ids": rows.to(self._on, non_blocking=True), "use_cache": False}
            paths = list(np.arange(rows.numel()).reshape(rows.shape))
        whole: list[list[int]] = [[], [], []]
        real: list[list[float]] = [[], [], []]
        for index, (sample, path) in enumerate(zip(samples, paths, strict=False)):
            rollout = sample.rollout
            trained = np.flatnonzero(rollout.loss_mask)
            whole[0] += path[len(rollout.prompt) - 1 + trained].tolist()
            whole[1] += [rollout.response[at] for at in trained]
            whole[2] += [index] * len(trained)
            real[0] += [sample.advantage] * len(trained)
            real[1] += [sample.weight] * len(trained)
            real[2] += [rollout.logprobs[at] for at in trained]
        columns = (*torch.tensor(whole, dtype=torch.int64).to(self._on), *torch.tensor(real).to(self._on))
        return Batch(inputs, *columns)

    def __call__(self, batch: Batch, sampling: Sampling, *, train_entropy: bool = False) -> tuple[Tensor, Tensor]:
        """Each trained token's log-probability, and the entropy at its place."""
        model, head = self._model, self._model.get_output_embeddings()
        score = partial(_score, sampling, train_entropy)
        if (after_head := self._after_head) is None:
            with packed.logits_only_at(model, batch.positions):
                return score(model(**batch.inputs).logits[0], batch.targets)

        hidden: list[Tensor] = []

        def withhold(_: object, inputs: tuple[Tensor]) -> Tensor:
            hidden.append(inputs[0].flatten(0, 1)[batch.positions])
            return inputs[0].detach()[:, :0]

        def of_chunk(states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            return score(after_head(head.forward(states)), targets)

        def in_chunks(*_: object) -> tuple[Tensor, Tensor]:
            """The last chunk's backward pass comes first, so only the others must be computed again."""
            *first, last = zip(hidden[0].split(LOGITS_AT_ONCE), batch.targets.split(LOGITS_AT_ONCE), strict=True)
            parts = [checkpoint(of_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in first]
            logprobs, entropies = zip(*parts, of_chunk(*last), strict=True)
            return torch.cat(logprobs), torch.cat(entropies)

        # Ahead of FSDP2's own hook, so the head is still gathered, and these are the outputs that it watches.
        with head.register_forward_pre_hook(withhold), model.register_forward_hook(in_chunks, prepend=True):
            return model(**batch.inputs)  # type: ignore[no-any-return]


def _score(sampling: Sampling, train_entropy: bool, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    distribution = log_distribution(logits, sampling.temperature, sampling.vocabulary, sampling.banned)
    with torch.set_grad_enabled(train_entropy and torch.is_grad_enabled()):
        entropy = -torch.linalg.vecdot(distribution.exp(), distribution)
    return distribution.gather(1, targets[:, None])[:, 0], entropy


@torch.no_grad()
def _learn_what_follows_the_head(model: Any, on: torch.device) -> Callable[[Tensor], Tensor] | None:
    """Models scale or cap their logits in their own ways. Known values are put through, to see how this one does."""
    known = torch.tensor([2.0**-12, 2.0**20, 1.0, -3.0, 17.0], device=on)

    def substitute(module: object, inputs: object, output: Tensor) -> Tensor:
        return known.repeat(-(-output.shape[-1] // len(known)))[: output.shape[-1]].expand(output.shape).clone()

    with model.get_output_embeddings().register_forward_hook(substitute):
        logits = model(input_ids=torch.zeros(1, 1, dtype=torch.int64, device=on), use_cache=False).logits[0, 0].float()
    reshard(model)
    scale, cap = float(logits[0] / known[0]), float(logits[1])
    capped = cap < 0.5 * scale * float(known[1])

    def after_head(raw: Tensor) -> Tensor:
        return (raw * (scale / cap)).tanh() * cap if capped else raw if scale == 1 else raw * scale

    if torch.allclose(after_head(substitute(None, None, logits)), logits, rtol=1e-5, atol=0):
        return after_head
    log.warning("this model changes its logits in a way of its own, so a micro-batch's are computed all at once")
    return None
