"""What one vLLM worker does when it is asked."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from shardwise.base.sizes import parse_budget
from shardwise.errors import InputError
from shardwise.serving import NAME
from shardwise.serving.weights.base import Weights
from shardwise.weights import device
from shardwise.weights.sync.connection import Connection, Pulled
from shardwise.weights.sync.prefetch import Prefetch
from shardwise.weights.sync.rounds import StateWithRounds


class Rank:
    def __init__(self, model: Any, weights: Weights | None, number: int) -> None:
        self._model, self._weights, self._number = model, weights, number
        self._compute_logits = model.compute_logits
        self._connection: Connection | None = None
        self._prefetch: Prefetch | None = None
        self._renewed = False

    def prepare(self, name: str, budget: int | str, transport: str, delta: bool, relay: bool) -> list[str]:
        """Returns what the user should know about how this model is updated."""
        if (weights := self._weights) is None:
            raise InputError(f"vLLM must be started with the load format {NAME}")
        budget = parse_budget(budget)
        name, notices = f"{name} rank {self._number}", weights.notices(budget)
        state = StateWithRounds(weights.in_place(), weights.rounds, self._begin)
        if relay and not weights.keeps_bits:
            notices.append("this vLLM may repack weights where they lie, so it relays none of them")
            relay = False
        self._connection = Connection(state, name=name, budget=budget, transport=transport, delta=delta, relay=relay)
        self._prefetch = Prefetch(self._connection)
        return notices

    def start_fetch(self, address: str, version: int, timeout: float) -> None:
        assert self._prefetch
        self._prefetch.start(address, version, timeout)

    def has_fetched(self) -> bool:
        assert self._prefetch
        return self._prefetch.has_ended()

    def pull(self, address: str, version: int, timeout: float) -> Pulled:
        assert self._connection and self._weights
        with torch.no_grad():
            try:
                pulled = self._connection.pull(address, version, timeout)
            except BaseException:
                self._weights.abandon()
                raise
            self._weights.finish()
        _finish_queued_work()
        self._renewed = True
        return pulled

    def holds(self) -> str | None:
        stamp = self._connection.holds if self._connection and self._renewed else None
        return str(stamp) if stamp else None

    def suspend(self, loses_weights: bool) -> None:
        """Before a sleep, which takes away the pages that a transport may have registered."""
        if loses_weights:
            self._renewed = False
        if self._connection:
            self._connection.suspend()

    def disconnect(self) -> None:
        if self._connection:
            self._connection.close()

    def restrict(self, vocabulary: int, banned: list[int]) -> None:
        """vLLM's own ways of barring tokens take only so many."""
        self._model.compute_logits = partial(_restricted, self._compute_logits, vocabulary, banned)

    def weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self._model.parameters())

    def _begin(self) -> None:
        assert self._weights
        self._renewed = False
        self._weights.begin()
        _finish_queued_work()  # transports write on streams of their own


def _finish_queued_work() -> None:
    device.synchronize({device.current()} - {device.HOST})


def _restricted(
    compute: Callable[..., Any], vocabulary: int, banned: list[int], *arguments: Any, **keywords: Any
) -> Any:
    logits = compute(*arguments, **keywords)
    if logits is not None:
        logits[..., vocabulary:] = -torch.inf
        for token in banned:
            logits[..., token] = -torch.inf
    return logits
