"""From a micro-batch of samples to the log-probabilities of their responses."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shardwise.errors import InputError
from shardwise.rl.algorithms import scores
from shardwise.rl.model import norms, packed
from shardwise.rl.model.attention import RowAttention
from shardwise.rl.model.rotary import Regimes, Rotary, regimes_of
from shardwise.rl.model.vision import Vision
from shardwise.rl.records.packing import Line, pack
from shardwise.rl.records.rollout import Sample, Sampling
from shardwise.rl.trainer.batching import MicroBatch
from shardwise.weights import device
from shardwise.weights.adapters.module import reshard

LOGITS_AT_ONCE = 512  # tokens

log = logging.getLogger(__name__)


class Collated(NamedTuple):
    """On the device. All but `inputs` and `regimes` has an entry for each trained token."""

    inputs: dict[str, Any]
    regimes: Regimes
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
        self._rotary = Rotary(model)
        self._told_of_regimes = False
        self.fused_norms = norms.fuse(model, on, dtype)
        self.fuses_scores = scores.can_fuse(on, dtype)
        self._after_head = _learn_what_follows_the_head(model, on)
        self.obstacle = packed.switch_on(model, on, dtype) if packing else "model.packing is off"

    def collate(self, samples: MicroBatch, images: Mapping[str, bytes]) -> Collated:
        """With no samples it is one token and nothing to train, so the rank still joins the collectives."""
        lines = [Line.of(sample.rollout, self._regime_of(sample)) for sample in samples]
        lines = lines or [Line((), (0,), 1, self._rotary.regime(1))]
        inputs: dict[str, Any]
        if self.obstacle is None:
            row = pack(lines)
            inputs, _ = packed.inputs_for(self._model, row, self._on, self._vision, images)
            inputs, paths = inputs | packed.attending(RowAttention(row, self._on)), row.paths
            regimes = row.regimes()[None]
        elif images:
            raise InputError(f"images need packed sequences, which this model cannot take: {self.obstacle}")
        else:  # padded on the right, where a causal model never looks
            width = max(len(line.tokens) for line in lines)
            rows = torch.tensor([line.tokens + (0,) * (width - len(line.tokens)) for line in lines])
            inputs = {"input_ids": device.upload(rows, self._on), "use_cache": False}
            paths = list(np.arange(rows.numel()).reshape(rows.shape))
            regimes = np.array([[line.regime] for line in lines])
        columns = (device.upload(column, self._on) for column in _trained_tokens(samples, paths))
        return Collated(inputs, regimes_of(regimes, self._on), *columns)

    def __call__(self, batch: Collated, sampling: Sampling, *, train_entropy: bool = False) -> tuple[Tensor, Tensor]:
        """Each trained token's log-probability, and the entropy at its place."""
        model, head = self._model, self._model.get_output_embeddings()
        score = partial(_score, sampling, train_entropy, self.fuses_scores)
        self._rotary.regimes = batch.regimes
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

    def _regime_of(self, sample: Sample) -> int:
        """By its whole length, as when transformers is given that sample alone."""
        rollout = sample.rollout
        regime = self._rotary.regime(len(rollout))
        if regime != self._rotary.regime(len(rollout.prompt)) and not self._told_of_regimes:
            self._told_of_regimes = True
            log.warning(
                "a sample grew past %d tokens, where this model's rotary frequencies change. It is trained with those "
                "of its whole length, and its first tokens were drawn with others, so logprob_gap will not be 0",
                self._rotary.longest_alike(len(rollout.prompt)),
            )
        return regime


def _trained_tokens(samples: MicroBatch, paths: list[NDArray[np.int64]]) -> list[Tensor]:
    """On the host, the fields of a `Batch` from `positions` on."""
    positions: list[int] = []
    targets: list[int] = []
    indices: list[int] = []
    advantages: list[float] = []
    weights: list[float] = []
    rollout_logprobs: list[float] = []
    for index, (sample, path) in enumerate(zip(samples, paths, strict=False)):
        rollout = sample.rollout
        positions += path[len(rollout.prompt) - 1 + np.flatnonzero(rollout.loss_mask)].tolist()
        targets += compress(rollout.response, rollout.loss_mask)
        rollout_logprobs += compress(rollout.logprobs, rollout.loss_mask)
        count = sum(rollout.loss_mask)
        indices += [index] * count
        advantages += [sample.advantage] * count
        weights += [sample.weight] * count
    whole = [torch.tensor(each, dtype=torch.int64) for each in (positions, targets, indices)]
    return whole + list(torch.tensor([advantages, weights, rollout_logprobs], dtype=torch.float32))


def _score(
    sampling: Sampling, train_entropy: bool, fused: bool, logits: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    distribution = scores.Distribution(sampling.temperature, sampling.vocabulary, sampling.banned)
    logprobs, entropies = scores.score(logits, targets, distribution, fused=fused)
    return logprobs, entropies if train_entropy else entropies.detach()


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
