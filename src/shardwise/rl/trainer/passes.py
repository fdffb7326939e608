"""The driver's half of a pass: what the ranks are sent, and what their answers add up to."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shardwise.errors import InputError
from shardwise.rl.algorithms.distribution import MODELS_OWN
from shardwise.rl.algorithms.objective import is_built_in, needed_columns
from shardwise.rl.algorithms.settings import LOSSES, SFT, VALUE, AlgorithmSettings
from shardwise.rl.records.datum import Datum
from shardwise.rl.trainer.batching import Plan
from shardwise.rl.trainer.entries import DatumChecker
from shardwise.rl.trainer.messages import TOKEN_TYPES, BatchResult, Entry, MicroBatch, PassResult, Sums, TrainerSetup
from shardwise.rl.trainer.replay import routing_metrics

_READ_BY_OUR_LOSSES = ("advantages", "rollout_logprobs", "reference_logprobs")


class Pass:
    """One `forward`, or with a loss one `forward_backward`. Making it checks the data."""

    def __init__(
        self,
        data: Iterable[Datum],
        loss: str | None,
        setup: TrainerSetup,
        reader: DatumChecker,
        shares: int,
        *,
        logprobs: bool,
    ) -> None:
        self._loss, self._algorithm, settings = loss, setup.algorithm, setup.trainer
        routing = setup.routing if settings.replay_routing else None
        entries = reader.entries(data, MODELS_OWN if loss == SFT else setup.distribution, routing)
        self._columns = _model_inputs(entries) if loss is None else _columns_for(loss, setup.algorithm, entries)
        self._has_gradient = loss is not None and _can_have_gradient(loss, setup.algorithm, entries)
        self.shares = shares
        self._plan = Plan(entries, self.shares, settings.most_tokens, packed=reader.limits.obstacle is None)
        self.rounds = self._plan.rounds
        self.logprobs = self._plan.zeros() if logprobs else None
        self._answered = [0] * self.shares
        self._sums: list[Sums] = []
        self._trained = self._computed = 0
        self._routing: NDArray[np.float64] | None = None

    def micro_batch(self, round_: int, share: int) -> MicroBatch:
        return replace(self._plan.micro_batch(round_, share, self._columns), pass_has_gradient=self._has_gradient)

    def add(self, share: int, result: BatchResult) -> None:
        """Take what came of a share's next micro-batch."""
        if self.logprobs is not None and result.logprobs is not None:
            self._plan.spread(self._answered[share], share, result.logprobs, self.logprobs)
        self._answered[share] += 1
        self._sums.append(result.sums)
        self._trained += result.trained
        self._computed += result.computed
        if result.routing is not None:
            self._routing = result.routing.astype(np.float64) + (0 if self._routing is None else self._routing)

    def result(self) -> PassResult:
        """Of a `forward_backward`, once all shares have answered."""
        tokens = max(1, self._trained)
        # In an order that does not depend on which rank answered first.
        sums = Sums(*(sum(sorted(column)) for column in zip(*self._sums, strict=True)))
        metrics = {"loss": sums.loss}
        if self._loss != VALUE:
            metrics["entropy"] = sums.entropy / tokens
        if self._loss != SFT:
            metrics["clip_fraction"] = math.fsum(np.float32(each.clipped) / np.float32(tokens) for each in self._sums)
            if self._algorithm.kl_coef and self._loss != VALUE:
                metrics["kl"] = sums.kl
        if "rollout_logprobs" in self._columns:
            metrics["logprob_gap"] = sums.logprob_gap / tokens
        if self._routing is not None:
            metrics |= routing_metrics(self._routing)
        metrics |= {"tokens/trained": self._trained, "tokens/computed": self._computed}
        return PassResult(sums.loss, metrics, sums, self.logprobs)


def _model_inputs(entries: Sequence[Entry]) -> list[str]:
    return [TOKEN_TYPES] if all(TOKEN_TYPES in entry.datum for entry in entries) else []


def _can_have_gradient(loss: str, settings: AlgorithmSettings, entries: Sequence[Entry]) -> bool:
    if loss not in LOSSES or settings.kl_coef or settings.entropy_coef:
        return True
    return any(entry.datum.read("advantages").any() for entry in entries if entry.read)


def _columns_for(loss: str, settings: AlgorithmSettings, entries: Sequence[Entry]) -> list[str]:
    """The columns to send. Raises if a datum with any weight lacks one that is needed."""
    if loss == SFT:
        return ["weights"]
    datums = {index: entry.datum for index, entry in enumerate(entries) if entry.read} or {0: entries[0].datum}
    for name, reason in needed_columns(loss, settings).items():
        for index, datum in datums.items():
            if name not in datum:
                raise InputError(f"datum {index}: it has no {name}, and {reason}")
    if loss == VALUE:
        has_old_values = any("old_values" in datum for datum in datums.values())
        return ["weights", "returns", "old_values"] if has_old_values else ["weights", "returns"]
    offered = _READ_BY_OUR_LOSSES if is_built_in(loss) else next(iter(datums.values())).names
    common = [name for name in offered if name != "tokens" and all(name in datum for datum in datums.values())]
    if any("old_logprobs" in datum for datum in datums.values()):
        common.append("old_logprobs")
    return list(dict.fromkeys(["weights", *common]))
