"""An engine's subscription, which follows the publisher from one address to the next."""

import logging
import threading
from collections.abc import Sequence
from functools import partial

import msgspec

from shardwise.base import memory
from shardwise.base.sizes import DEFAULT_BUDGET
from shardwise.weights.adapters.shard import State
from shardwise.weights.sync.messages import Stamp
from shardwise.weights.sync.sharing import CannotShareError, SharingReader
from shardwise.weights.sync.subscriber import Subscriber

log = logging.getLogger(__name__)


class Pulled(msgspec.Struct, frozen=True):
    bytes: int  # summed over the replica's ranks
    rise: int  # of memory during the pull, on the rank where it rose most

    @staticmethod
    def together(parts: Sequence["Pulled"]) -> "Pulled":
        return Pulled(sum(each.bytes for each in parts), max((each.rise for each in parts), default=0))


class Connection:
    """Every method may be called from any thread, and waits for one that is under way.

    Args:
        share: put the publisher's own memory under the tensors, in place of a copy. That takes one rank in direct
            mode, with the same device, dtypes and strides; otherwise they are copied, with a warning.
        others: as for a `Subscriber`.
    """

    def __init__(
        self,
        state: State,
        *,
        name: str = "engine",
        budget: int | str = DEFAULT_BUDGET,
        transport: str = "auto",
        delta: bool = False,
        relay: bool = False,
        share: bool = False,
    ) -> None:
        self._state, self._name, self._may_share = state, name, share
        self._subscribe = partial(
            Subscriber, state, name=name, budget=budget, transport=transport, delta=delta, relay=relay
        )
        self._one_at_a_time = threading.RLock()
        self._address: str | None = None
        self._sharing: SharingReader | None = None
        self.subscriber: Subscriber | None = None

    @property
    def holds(self) -> Stamp | None:
        """The version that the weights hold, or None if they are not whole."""
        if sharing := self._sharing:
            return sharing.holds
        subscriber = self.subscriber
        return subscriber._holds if subscriber else None

    @property
    def shares(self) -> bool:
        """Whether the weights are the publisher's memory, which must be neither written nor freed."""
        return self._sharing is not None

    def fetch(self, address: str, version: int, timeout: float) -> None:
        """Do what can be done for the `pull` of that version while the engine serves."""
        with self._one_at_a_time:
            if self.subscriber and self.subscriber.whole and address == self._address:
                self.subscriber.fetch(version, exact=True, timeout=timeout)

    def pull(self, address: str, version: int, timeout: float) -> Pulled:
        """Shared weights stay leased until `suspend`."""
        with self._one_at_a_time:
            if address != self._address:
                self.close()
                self._address = address
            if self._may_share and self._share(address, version, timeout):
                return Pulled(0, 0)
            self.subscriber = subscriber = self.subscriber or self._subscribe(address)
            with memory.rise() as risen:
                report = subscriber.pull(version, exact=True, timeout=timeout)
            return Pulled(report.bytes, risen())

    def suspend(self) -> None:
        """Call it before the weights lose their memory, or before the publisher reclaims those that it shares.

        The plan and the mappings are kept. It raises if shared weights may have changed before this call.
        """
        with self._one_at_a_time:
            if self._sharing:
                self._sharing.give_back()
            if self.subscriber:
                self.subscriber._suspend()

    def close(self) -> None:
        with self._one_at_a_time:
            reader, self._sharing, self.subscriber = self._sharing or self.subscriber, None, None
            if reader:
                reader.close()

    def _share(self, address: str, version: int, timeout: float) -> bool:
        self._sharing = self._sharing or SharingReader(self._state, address, self._name)
        try:
            self._sharing.pull(version, timeout)
        except CannotShareError as error:
            log.warning("the engine keeps a copy of the weights, and cannot share the trainer's, because %s", error)
            self.close()
            self._may_share = False
        return self._may_share
