"""Fill a reader's tensors under a lease, by the cheapest way that is open: a delta, relays, or a full read."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from shardwise.base.wire import ConnectionLostError
from shardwise.errors import SyncError
from shardwise.weights import device
from shardwise.weights.adapters.describe import Description
from shardwise.weights.layout import Holding
from shardwise.weights.sync import messages as m
from shardwise.weights.sync.relay import Detour
from shardwise.weights.sync.rounds import Round
from shardwise.weights.sync.transfer import Stage, Transfer
from shardwise.weights.transport.choose import Opener
from shardwise.weights.transport.delta import DeltaLink
from shardwise.weights.transport.proof import ChecksumError, ProofLink
from shardwise.weights.transport.protocol import Snapshot

log = logging.getLogger(__name__)


@dataclass
class Tally:
    bytes: int = 0
    transports: set[str] = field(default_factory=set)
    delta: bool = False


class Filler:
    def __init__(
        self, transfer: Transfer, opener: Opener, pieces_of: Callable[[m.Listing], Holding], *, verify: bool
    ) -> None:
        self._transfer, self._opener, self._pieces_of, self._verify = transfer, opener, pieces_of, verify
        self._ranks = len(transfer.links.holders)
        self._detour: Detour | None = None

    def prepare(self, lease: m.Lease) -> None:
        """Reach the holders first, so that most failures come before the first write."""
        self._with_live_links(partial(self._reach, lease))

    def _with_live_links(self, work: Callable[[], None]) -> None:
        """Do `work`, and once more on new links if those that were kept since the last pull have died."""
        try:
            work()
        except ConnectionLostError:
            self._transfer.disconnect()
            work()

    def _reach(self, lease: m.Lease) -> None:
        if lease.base_slots:
            self._transfer.plain.prepare([DeltaLink] * self._ranks)
        elif not lease.relays:
            self._transfer.plain.prepare([self._opener] * self._ranks)

    def fill(self, lease: m.Lease) -> Tally:
        bases: Sequence[int | None] = lease.base_slots or [None] * self._ranks
        snapshots = [Snapshot(slot, base) for slot, base in zip(lease.slots, bases, strict=True)]
        tally = Tally()
        tally.delta = bool(lease.base_slots) and self._patch(snapshots, tally)
        if not tally.delta and not (lease.relays and self._borrow(lease, snapshots, tally)):
            self._read(self._transfer.plain, snapshots, tally)
        for stage, each in self._transfer.rounds:
            each.begin()
            device.synchronize(self._transfer.links.reader.devices)
            self._read(stage, snapshots, tally)
            each.finish()
            device.synchronize(self._transfer.links.reader.devices)
        return tally

    def release_targets(self) -> None:
        """Before the reader's memory moves or is unmapped."""
        self._drop_detour()
        self._transfer.release_targets()

    def aim_at(self, description: Description, rounds: list[Round]) -> None:
        """After it has moved."""
        self._transfer.aim_at(description, rounds)

    def close(self) -> None:
        self._drop_detour()
        self._transfer.disconnect()

    def _patch(self, snapshots: list[Snapshot], tally: Tally) -> bool:
        try:
            self._run(self._transfer.plain, DeltaLink, snapshots, tally)
        except ChecksumError as error:
            log.warning("the weights had changed since the last pull, so all are read again: %s", error)
            self._transfer.disconnect()
            return False
        return True

    def _borrow(self, lease: m.Lease, snapshots: list[Snapshot], tally: Tally) -> bool:
        try:
            if self._detour is None or self._detour.listings != [relay.listing for relay in lease.relays]:
                self._drop_detour()
                self._detour = Detour(self._transfer, lease.relays, self._pieces_of)
            if not self._detour.borrows:
                return False
            nbytes, used = self._detour.run(self._opener, lease, snapshots)
            tally.bytes += nbytes
            tally.transports |= used
            self._prove(self._transfer.plain, snapshots)
        except SyncError as error:
            log.warning("a relay failed, so version %d is read from the publisher: %s", lease.stamp.version, error)
            self._drop_detour()
            self._transfer.disconnect()
            return False
        return True

    def _read(self, stage: Stage, snapshots: list[Snapshot], tally: Tally) -> None:
        self._run(stage, self._opener, snapshots, tally)
        self._prove(stage, snapshots)

    def _prove(self, stage: Stage, snapshots: list[Snapshot]) -> None:
        if self._verify:
            self._run(stage, ProofLink, snapshots, Tally())

    def _run(self, stage: Stage, opener: Opener, snapshots: list[Snapshot], tally: Tally) -> None:
        self._with_live_links(partial(self._run_once, stage, opener, snapshots, tally))

    def _run_once(self, stage: Stage, opener: Opener, snapshots: list[Snapshot], tally: Tally) -> None:
        openers = [opener] * self._ranks
        used = stage.prepare(openers)
        tally.bytes += stage.run(openers, snapshots)
        tally.transports |= used

    def _drop_detour(self) -> None:
        if self._detour:
            self._detour.links.close()
        self._detour = None
