"""This rank's stage of one model: from a micro-batch to hidden states, and on the last stage to log-probabilities."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core import tensor_parallel
from torch import Tensor

from shardwise.rl.algorithms import nucleus, scores
from shardwise.rl.algorithms.distribution import Distribution
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.packing import Indices, Line
from shardwise.rl.trainer import activations, replay, tokens
from shardwise.rl.trainer.megatron.build import build_model
from shardwise.rl.trainer.megatron.layout import RankLayout
from shardwise.rl.trainer.megatron.routing import StageRouting
from shardwise.rl.trainer.messages import MicroBatch
from shardwise.weights import device


class PaddedBatch(NamedTuple):
    source: MicroBatch
    rows: Indices
    paths: list[Indices]  # for each row, where its tokens are when the rows are flattened

    @property
    def computed(self) -> int:
        return self.rows.size if self.source.entries else 0


class Scored(NamedTuple):
    """With an entry for each trained token."""

    logprobs: Tensor
    entropies: Tensor
    tokens: tokens.TrainedTokens


class ModelStage:
    """It calls the parts of a `GPTModel` itself, whose own forward pass would compute every token's logits at once."""

    def __init__(self, layout: RankLayout, config: Any, rotary_class: Any, dtype: torch.dtype) -> None:
        """`config` and `rotary_class` are those of transformers, which so decides the frequencies of any scaling."""
        self._layout, self._on = layout, device.current()
        rotary = rotary_class(config)
        self._frequencies = torch.cat([rotary.inv_freq, rotary.inv_freq]).to(self._on, torch.float32)
        # YaRN scales queries and keys alike.
        self.model = build_model(layout, dtype, rotary.attention_scaling**2 * layout.architecture.head_width**-0.5)
        self.routing = StageRouting(self.model, layout)
        self._fuses_scores = self.model.post_process and scores.can_fuse(self._on, dtype)

    def pad(self, batch: MicroBatch) -> PaddedBatch:
        """Tensor-parallel ranks take equal parts of each row. An empty batch gets one, to join the collectives."""
        lines = [entry.line() for entry in batch.entries] or [Line((), as_ids([0]))]
        return PaddedBatch(batch, *tokens.padded_rows(lines, self._layout.trainer.tp))

    def run(self, batch: PaddedBatch) -> Tensor:
        """The hidden states of this rank's part of each row, [tokens, rows, width]."""
        hidden = self._embed(batch.rows) if self.model.pre_process else None  # or the schedule has set the input
        places = torch.arange(batch.rows.shape[1], dtype=torch.float32, device=self._on)
        angles = (places[:, None] * self._frequencies)[:, None, None]
        with self.routing.following(self._wanted_experts(batch)):
            states: Tensor = self.model.decoder(hidden_states=hidden, attention_mask=None, rotary_pos_emb=angles)
        return states

    def score(self, hidden: Tensor, batch: PaddedBatch, distribution: Distribution) -> Scored:
        """On the last stage, from what `run` gave. Every tensor-parallel rank gets all the results."""
        entries = batch.source.entries
        trained = [entry.trained() for entry in entries]
        of_trained = tokens.trained_tokens(batch.source, trained, self._on)
        whole = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        row, place = np.divmod(tokens.predicting(batch.paths, trained), batch.rows.shape[1])
        states = whole.flatten(0, 1)[tokens.upload(place * len(batch.rows) + row, self._on)]
        if not entries:  # there are no logits to gather, but the backward pass must still reach every layer
            return Scored(states.float().sum(1), states.float().sum(1), of_trained)
        ids = min(distribution.vocabulary, self._layout.architecture.vocabulary)  # padding takes no probability
        of_chunk = partial(self._score_chunk, distribution._replace(vocabulary=ids))
        table = replay.nucleus_table(entries)
        return Scored(*activations.scored_in_chunks(of_chunk, states, of_trained.targets, table), of_trained)

    def _score_chunk(
        self, distribution: Distribution, states: Tensor, targets: Tensor, nuclei: Tensor
    ) -> tuple[Tensor, Tensor]:
        tied = self._layout.architecture.tied
        weight = self.model.shared_embedding_or_output_weight() if tied else self.model.output_layer.weight
        logits = tensor_parallel.gather_from_tensor_model_parallel_region(states @ weight.T)
        logits = nucleus.restrict(logits, targets, nuclei, distribution)
        return scores.score(logits, targets, distribution, fused=self._fuses_scores)

    def _embed(self, rows: Indices) -> Tensor:
        hidden: Tensor = self.model.embedding(input_ids=tokens.upload(rows, self._on), position_ids=None)
        padding_id = self._layout.architecture.padding_id
        if padding_id is None or not hidden.requires_grad:
            return hidden
        is_padding = tokens.upload(self._own_part(rows) == padding_id, self._on)
        return torch.where(is_padding[..., None], hidden.detach(), hidden)

    def _wanted_experts(self, batch: PaddedBatch) -> Tensor | None:
        """For this rank's tokens in the order that its routers see them: [tokens, routers of the model, chosen]."""
        experts = replay.experts_along(batch.source.entries, batch.paths, batch.rows.size)
        if experts is None:
            return None
        own = self._own_part(experts.reshape(*batch.rows.shape, *experts.shape[1:]))
        return tokens.upload(own, self._on).flatten(0, 1)

    def _own_part(self, by_row: Any) -> Any:
        """From an array of [rows, tokens, ...] to this rank's [tokens, rows, ...]."""
        tp = self._layout.trainer.tp
        return np.ascontiguousarray(np.split(by_row.swapaxes(0, 1), tp)[self._layout.rank % tp])
