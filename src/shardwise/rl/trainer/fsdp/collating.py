"""From a micro-batch to tensors on the device: the model's arguments, and what a loss needs of each trained token."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from shardwise.rl.model import packed
from shardwise.rl.model.collectives import sum_value
from shardwise.rl.model.rotary import Regimes, Rotary, regimes_of
from shardwise.rl.model.row_parts import RowPart
from shardwise.rl.model.vision import Vision
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.packing import Indices, Line, pack
from shardwise.rl.trainer import replay, tokens
from shardwise.rl.trainer.fsdp import context
from shardwise.rl.trainer.messages import Entry, MicroBatch

log = logging.getLogger(__name__)


class SharedRow(NamedTuple):
    """What falls to this rank of a micro-batch, with `trainer.cp`."""

    part: RowPart
    scored: Tensor  # among the trained tokens, those that a token of the part predicts
    has_images: bool  # then the model's arguments are still those of the whole row


class Collated(NamedTuple):
    """A micro-batch on the device. From `targets` on, there is an entry for each trained token."""

    inputs: dict[str, Any]
    regimes: Regimes
    computed: int  # tokens
    shared: SharedRow | None
    positions: Tensor  # for each trained token that this rank scores, the one before it among its flattened inputs
    nuclei: Tensor  # for the same tokens, the table that `nucleus.restrict` takes; it stays on the host
    experts: Tensor | None  # that must read each of this rank's flattened inputs
    targets: Tensor
    sample: Tensor  # the datum that it belongs to
    columns: dict[str, Tensor]

    def scored_here(self, values: Tensor) -> Tensor:
        """Of an entry for each trained token, those that go with `positions`."""
        return values[self.shared.scored] if self.shared else values

    def joined(self, values: Tensor) -> Tensor:
        """From an entry for each of `positions` to one for each trained token.

        So all ranks that share a row compute the whole loss, whatever it is, and each gets its own tokens' gradient.
        """
        if not self.shared:
            return values
        spread = values.new_zeros((len(self.targets), *values.shape[1:])).index_put((self.shared.scored,), values)
        return sum_value(spread, self.shared.part.group)


class _Layout(NamedTuple):
    inputs: dict[str, Any]
    shape: tuple[int, int]  # rows and tokens, over all ranks that share them
    paths: list[Indices]  # for each line, where its tokens are among those, flattened
    regimes: Indices  # broadcasts to this rank's [rows, tokens]
    part: RowPart | None = None


class Collator:
    def __init__(
        self,
        model: Any,
        on: torch.device,
        vision: Vision,
        rotary: Rotary,
        *,
        packs: bool,
        row_group: dist.ProcessGroup | None,
    ) -> None:
        self._model, self._on, self._vision, self._rotary = model, on, vision, rotary
        self._packs, self._row_group = packs, row_group
        self._told_of_regimes = False

    def __call__(self, batch: MicroBatch) -> Collated:
        """Lay a micro-batch out, and move it to the device. An empty one gets a token, to join the collectives."""
        entries = batch.entries
        trained = [entry.trained() for entry in entries]
        # A datum's regime goes by its whole length, as when transformers is given it alone.
        lines = [entry.line()._replace(regime=self._rotary.regime(entry.length)) for entry in entries]
        if "rollout_logprobs" in batch.columns:
            self._warn_of_changed_regimes(lines, trained)
        lines = lines or [Line((), as_ids([0]), regime=self._rotary.regime(1))]
        layout = self._packed(lines, batch.images) if self._packs else self._padded(lines)
        positions, shared = tokens.predicting(layout.paths, trained), None
        nuclei = replay.nucleus_table(entries)
        if part := layout.part:
            scored = np.flatnonzero((positions >= part.start) & (positions < part.start + part.length))
            positions, nuclei = positions[scored] - part.start, nuclei[torch.from_numpy(scored)]
            shared = SharedRow(part, self._upload(scored), any(line.images for line in lines))
        targets, sample, columns = tokens.trained_tokens(batch, trained, self._on)
        return Collated(
            inputs=layout.inputs,
            regimes=regimes_of(layout.regimes, self._on),
            computed=layout.shape[0] * layout.shape[1] if entries else 0,
            shared=shared,
            positions=self._upload(positions),
            nuclei=nuclei,
            experts=self._experts(entries, layout),
            targets=targets,
            sample=sample,
            columns=columns,
        )

    def _packed(self, lines: list[Line], images: Mapping[str, bytes]) -> _Layout:
        row = pack(lines)
        inputs, _ = packed.inputs_for(self._model, row, self._on, self._vision, images)
        shape, regimes = (1, len(row.tokens)), row.regimes()[None]
        if self._row_group is None:
            mixers = packed.mixers_for(self._model, row, self._on)
            return _Layout(inputs | packed.attending(*mixers), shape, row.paths, regimes)
        part = RowPart(len(row.tokens), self._row_group)
        if not any(line.images for line in lines):
            inputs = context.own_inputs(inputs, part)
        regimes = part.own(torch.from_numpy(regimes), 1).numpy()
        return _Layout(inputs | context.attending(self._model, row, part, self._on), shape, row.paths, regimes, part)

    def _padded(self, lines: list[Line]) -> _Layout:
        rows, paths = tokens.padded_rows(lines)
        inputs = {"input_ids": self._upload(rows), "use_cache": False}
        return _Layout(inputs, (len(rows), rows.shape[1]), paths, np.array([[line.regime] for line in lines]))

    def _experts(self, entries: list[Entry], layout: _Layout) -> Tensor | None:
        experts = replay.experts_along(entries, layout.paths, layout.shape[0] * layout.shape[1])
        if experts is None:
            return None
        if part := layout.part:
            own = experts[part.start : part.start + part.real]
            experts = np.pad(own, [(0, part.length - part.real), (0, 0), (0, 0)], constant_values=-1)
        return self._upload(experts)

    def _upload(self, array: NDArray[Any]) -> Tensor:
        return tokens.upload(array, self._on)

    def _warn_of_changed_regimes(self, lines: list[Line], trained: list[Indices]) -> None:
        for line, indices in zip(lines, trained, strict=True):
            prompt_length = int(indices[0])
            if line.regime != self._rotary.regime(prompt_length) and not self._told_of_regimes:
                self._told_of_regimes = True
                log.warning(
                    "a sample grew past %d tokens, where this model's rotary frequencies change. It is trained with "
                    "those of its whole length, and its first tokens were drawn with others, so logprob_gap will not "
                    "be 0",
                    self._rotary.longest_alike(prompt_length),
                )
