"""From a micro-batch to the log-probabilities of its trained tokens."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.rl.algorithms import scores
from shardwise.rl.algorithms.distribution import Distribution
from shardwise.rl.model import linears, norms, packed, routing
from shardwise.rl.model.rotary import Rotary
from shardwise.rl.model.vision import Vision
from shardwise.rl.trainer import activations
from shardwise.rl.trainer.fsdp import context
from shardwise.rl.trainer.fsdp.collating import Collated, Collator
from shardwise.weights.adapters.module import reshard

_Score = Callable[..., tuple[Tensor, Tensor]]  # from logits to log-probabilities and entropies

log = logging.getLogger(__name__)


class Forward:
    def __init__(
        self,
        model: Any,
        on: torch.device,
        dtype: torch.dtype,
        vision: Vision,
        *,
        packing: bool,
        row_group: dist.ProcessGroup | None = None,
    ) -> None:
        """It runs the model, which must have its weights, on every rank. Those of `row_group` share each row."""
        self._model = model
        self._rotary = Rotary(model)
        self._routing, self._row_group = routing.Replay(model), row_group
        linears.speed_up(model, on, dtype)
        self.fused_norms = norms.fuse(model, on, dtype)
        self.fuses_scores = scores.can_fuse(on, dtype)
        self._after_head = _learn_what_follows_the_head(model, on)
        self.obstacle = packed.switch_on(model, on, dtype) if packing else "model.packing is off"
        if row_group is not None:
            context.try_out(model, self.obstacle, row_group, on, dtype)
        self.collate = Collator(model, on, vision, self._rotary, packs=not self.obstacle, row_group=row_group)

    def __call__(
        self, batch: Collated, distribution: Distribution, *, train_entropy: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Each trained token's log-probability, and the entropy at its place."""
        score = partial(_score, distribution, train_entropy, self.fuses_scores)
        logprobs, entropies = self._scored(batch, score, batch.scored_here(batch.targets), batch.nuclei)
        return batch.joined(logprobs), batch.joined(entropies)

    def tally(self) -> Tensor | None:
        """The counts of the last pass's routing, over its whole row, if that was replayed."""
        counts = self._routing.tally()
        if counts is not None and self._row_group is not None:
            dist.all_reduce(counts, group=self._row_group)
        return counts

    def _scored(self, batch: Collated, score: _Score, *by_token: Tensor) -> tuple[Tensor, Tensor]:
        """`score` gets the logits at some of `batch.positions`, and the same entries of each of `by_token`."""
        model, head = self._model, self._model.get_output_embeddings()
        if self._after_head is None:
            with packed.logits_only_at(model, batch.positions):
                return score(self._run(batch).logits[0], *by_token)

        hidden: list[Tensor] = []

        def withhold(_: object, inputs: tuple[Tensor]) -> Tensor:
            hidden.append(inputs[0].flatten(0, 1)[batch.positions])
            return inputs[0].detach()[:, :0]

        def of_chunk(states: Tensor, *entries: Tensor) -> tuple[Tensor, Tensor]:
            return self._of_states(states, lambda logits: score(logits, *entries))

        def in_chunks(*_: object) -> tuple[Tensor, Tensor]:
            return activations.scored_in_chunks(of_chunk, hidden[0], *by_token)

        # Ahead of FSDP2's own hook, so the head is still gathered, and these are the outputs that it watches.
        with head.register_forward_pre_hook(withhold), model.register_forward_hook(in_chunks, prepend=True):
            return self._run(batch)  # type: ignore[no-any-return]

    def _of_states(self, states: Tensor, score: _Score) -> tuple[Tensor, Tensor]:
        """Score some tokens, from the last layer's states before them."""
        assert self._after_head
        return score(self._after_head(self._model.get_output_embeddings().forward(states)))

    def _run(self, batch: Collated) -> Any:
        """The model's output, for this rank's tokens."""
        self._rotary.regimes = batch.regimes
        self._routing.follow(batch.experts)
        if batch.shared and batch.shared.has_images:
            with context.cutting_after_the_images(self._model, batch.shared.part):
                return self._model(**batch.inputs)
        return self._model(**batch.inputs)


def _score(
    distribution: Distribution, train_entropy: bool, fused: bool, logits: Tensor, targets: Tensor, nuclei: Tensor
) -> tuple[Tensor, Tensor]:
    logprobs, entropies = scores.score(logits, targets, distribution, fused=fused, nuclei=nuclei)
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
