"""From a micro-batch to the log-probabilities of its trained tokens."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shardwise.rl.algorithms import scores
from shardwise.rl.algorithms.distribution import Distribution
from shardwise.rl.model import norms, packed
from shardwise.rl.model.attention import RowAttention
from shardwise.rl.model.rotary import Regimes, Rotary, regimes_of
from shardwise.rl.model.vision import Vision
from shardwise.rl.records.arrays import Reals, as_ids
from shardwise.rl.records.packing import Indices, Line, pack
from shardwise.rl.trainer.messages import MicroBatch
from shardwise.weights import device
from shardwise.weights.adapters.module import reshard

LOGITS_AT_ONCE = 512  # tokens

log = logging.getLogger(__name__)


class Collated(NamedTuple):
    """A micro-batch on the device. From `positions` on, there is an entry for each trained token."""

    inputs: dict[str, Any]
    regimes: Regimes
    computed: int  # tokens
    positions: Tensor  # among the flattened inputs, of the token before it
    targets: Tensor
    sample: Tensor  # the datum that it belongs to
    columns: dict[str, Tensor]


class _Layout(NamedTuple):
    inputs: dict[str, Any]
    paths: list[Indices]  # for each line, where its tokens are among the flattened inputs
    regimes: Indices  # broadcasts to [rows, tokens]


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

    def collate(self, batch: MicroBatch) -> Collated:
        """Lay a micro-batch out, and move it to the device. An empty one gets a token, to join the collectives."""
        entries = batch.entries
        trained = [entry.trained() for entry in entries]
        # A datum's regime goes by its whole length, as when transformers is given it alone.
        lines = [entry.line()._replace(regime=self._rotary.regime(entry.length)) for entry in entries]
        if "rollout_logprobs" in batch.columns:
            self._warn_of_changed_regimes(lines, trained)
        lines = lines or [Line((), as_ids([0]), regime=self._rotary.regime(1))]
        layout = self._padded(lines) if self.obstacle else self._packed(lines, batch.images)
        positions = [path[indices - 1] for path, indices in zip(layout.paths, trained, strict=False)]

        def of_trained(name: str, dtype: type[np.number]) -> NDArray[Any]:
            """A column that a datum lacks is NaN there."""
            parts = [
                entry.datum.read(name)[indices] if name in entry.datum else np.full(len(indices), np.nan)
                for entry, indices in zip(entries, trained, strict=True)
            ]
            return np.concatenate([np.empty(0, dtype), *parts], dtype=dtype)

        return Collated(
            inputs=layout.inputs,
            regimes=regimes_of(layout.regimes, self._on),
            computed=layout.inputs["input_ids"].numel() if entries else 0,
            positions=self._upload(np.concatenate([np.arange(0), *positions])),
            targets=self._upload(of_trained("tokens", np.int64)),
            sample=self._upload(np.arange(len(trained)).repeat([len(indices) for indices in trained])),
            columns=self._upload_columns({name: of_trained(name, np.float32) for name in batch.columns}),
        )

    def __call__(
        self, batch: Collated, distribution: Distribution, *, train_entropy: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Each trained token's log-probability, and the entropy at its place."""
        model, head = self._model, self._model.get_output_embeddings()
        score = partial(_score, distribution, train_entropy, self.fuses_scores)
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

    def _packed(self, lines: list[Line], images: Mapping[str, bytes]) -> _Layout:
        row = pack(lines)
        inputs, _ = packed.inputs_for(self._model, row, self._on, self._vision, images)
        return _Layout(inputs | packed.attending(RowAttention(row, self._on)), row.paths, row.regimes()[None])

    def _padded(self, lines: list[Line]) -> _Layout:
        """A row for each line, padded on the right, where a causal model never looks."""
        rows = np.zeros((len(lines), max(len(line.tokens) for line in lines)), np.int64)
        for row, line in zip(rows, lines, strict=True):
            row[: len(line.tokens)] = line.tokens
        inputs = {"input_ids": self._upload(rows), "use_cache": False}
        paths = list(np.arange(rows.size).reshape(rows.shape))
        return _Layout(inputs, paths, np.array([[line.regime] for line in lines]))

    def _upload(self, array: NDArray[Any]) -> Tensor:
        return device.upload(torch.tensor(array), self._on)

    def _upload_columns(self, columns: Mapping[str, Reals]) -> dict[str, Tensor]:
        """All in one copy."""
        if not columns:
            return {}
        # A CPU rounds a dot product by its alignment, and the released losses come from weights in the second row.
        names = [name for name in columns if name != "weights"]
        names.insert(1, "weights")
        return dict(zip(names, self._upload(np.stack([columns[name] for name in names])), strict=True))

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


def _score(
    distribution: Distribution, train_entropy: bool, fused: bool, logits: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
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
