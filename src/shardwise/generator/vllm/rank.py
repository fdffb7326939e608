"""What one vLLM worker does when it is asked."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from shardwise.adapters.shard import Shard
from shardwise.errors import InputError
from shardwise.generator.connection import Connection
from shardwise.generator.settings import Pulled
from shardwise.generator.vllm import NAME
from shardwise.generator.vllm.weights import Weights
from shardwise.sizes import parse_budget
from shardwise.sync.subscriber import Subscriber
from shardwise.sync.transfer import Round


class Rank:
    def __init__(self, model: Any, weights: Weights | None, number: int) -> None:
        self._model, self._weights, self._number = model, weights, number
        self._compute_logits = model.compute_logits
        self._connection: Connection | None = None
        self._renewed = False

    def prepare(self, name: str, budget: int | str, transport: str) -> list[str]:
        """Returns what the user should know about how this model is updated."""
        if (weights := self._weights) is None:
            raise InputError(f"vLLM must be started with the load format {NAME}")
        budget = parse_budget(budget)
        name, notices = f"{name} rank {self._number}", weights.check(budget)
        self._connection = Connection(partial(_Subscriber, weights, budget=budget, transport=transport, name=name))
        return notices

    def pull(self, address: str, version: int, timeout: float) -> Pulled:
        assert self._connection and self._weights
        with self._weights.renewing():
            pulled = self._connection.pull(address, version, timeout)
            self._renewed = False
        self._renewed = True
        return pulled

    def holds(self) -> str | None:
        subscriber = self._connection.subscriber if self._connection else None
        return str(subscriber._holds) if subscriber and subscriber.whole and self._renewed else None

    def disconnect(self) -> None:
        if self._connection:
            self._connection.close()

    def restrict(self, vocabulary: int, banned: list[int]) -> None:
        """vLLM's own ways of barring tokens take only so many."""
        self._model.compute_logits = partial(_restricted, self._compute_logits, vocabulary, banned)

    def weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self._model.parameters())


class _Subscriber(Subscriber):
    def __init__(self, weights: Weights, address: str, **options: Any) -> None:
        self._weights = weights
        state: dict[str, list[Shard]] = weights.in_place()
        super().__init__(state, address, **options)

    def _plan_rounds(self) -> tuple[list[Round], int]:
        return self._weights.rounds(self._budget)


def _restricted(
    compute: Callable[..., Any], vocabulary: int, banned: list[int], *arguments: Any, **keywords: Any
) -> Any:
    logits = compute(*arguments, **keywords)
    if logits is not None:
        logits[..., vocabulary:] = -torch.inf
        for token in banned:
            logits[..., token] = -torch.inf
    return logits
