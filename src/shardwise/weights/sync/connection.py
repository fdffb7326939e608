"""An engine's subscription, which follows the publisher from one address to the next."""

from collections.abc import Callable, Sequence

import msgspec

from shardwise.base import memory
from shardwise.weights.sync.subscriber import Subscriber


class Pulled(msgspec.Struct, frozen=True):
    bytes: int  # summed over the replica's ranks
    rise: int  # of memory during the pull, on the rank where it rose most

    @staticmethod
    def together(parts: Sequence["Pulled"]) -> "Pulled":
        return Pulled(sum(each.bytes for each in parts), max((each.rise for each in parts), default=0))


class Connection:
    def __init__(self, subscribe: Callable[[str], Subscriber]) -> None:
        self._subscribe = subscribe
        self._address: str | None = None
        self.subscriber: Subscriber | None = None

    def pull(self, address: str, version: int, timeout: float) -> Pulled:
        if self.subscriber is None or address != self._address:
            self.close()
            self.subscriber, self._address = self._subscribe(address), address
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
