"""An engine's subscription, which follows the publisher from one address to the next."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
import torch

from shardwise.base import memory
from shardwise.base.sizes import DEFAULT_BUDGET
from shardwise.weights.adapters.shard import State
from shardwise.weights.sync.messages import Stamp
from shardwise.weights.sync.subscriber import Subscriber


class Pulled(msgspec.Struct, frozen=True):
    bytes: int  # summed over the replica's ranks
    rise: int  # of memory during the pull, on the rank where it rose most

    @staticmethod
    def together(parts: Sequence["Pulled"]) -> "Pulled":
        return Pulled(sum(each.bytes for each in parts), max((each.rise for each in parts), default=0))


class Connection:
    """The arguments are a `Subscriber`'s. An address may be a URL, for which `delta` is the publisher's choice."""

    def __init__(
        self,
        state: State | Callable[[str], Subscriber],
        *,
        name: str | None = None,
        budget: int | str = DEFAULT_BUDGET,
        transport: str = "auto",
        delta: bool = False,
        relay: bool = False,
        share: bool = False,
    ) -> None:
        self._subscribe: Any = state
        if isinstance(state, Mapping | torch.nn.Module):
            self._subscribe = partial(
                Subscriber, state, name=name, budget=budget, transport=transport, delta=delta, relay=relay
            )
        self._address: str | None = None
        self.subscriber: Subscriber | None = None

    @property
    def holds(self) -> Stamp | None:
        """The version that the weights hold, or None if they are not whole."""
        return self.subscriber._holds if self.subscriber else None

    def fetch(self, address: str, version: int, timeout: float) -> None:
        """Do what can be done for the `pull` of that version while the engine serves. Any thread may call it."""
        subscriber = self.subscriber
        if subscriber and subscriber.whole and address == self._address:
            subscriber.fetch(version, exact=True, timeout=timeout)

    def pull(self, address: str, version: int, timeout: float) -> Pulled:
        if self.subscriber is None or address != self._address:
            self.close()
            self.subscriber, self._address = self._subscribe(address), address
        assert self.subscriber
        with memory.rise() as risen:
            report = self.subscriber.pull(version, exact=True, timeout=timeout)
        return Pulled(report.bytes, risen())

    def suspend(self) -> None:
        """Call it before the weights lose their memory. The plan and the publisher's mapped slots are kept."""
        if self.subscriber:
            self.subscriber._suspend()

    def close(self) -> None:
        subscriber, self.subscriber = self.subscriber, None
        if subscriber:
            subscriber.close()
