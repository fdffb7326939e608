"""Fill a reader's tensors under a lease, by the cheapest way that is open: a delta, relays, or a full read.

What comes over TCP can be fetched ahead, under a lease of its own, to a shelf from which the filling then takes it.
"""

import contextlib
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
from shardwise.weights.sync.relay import Detour, Lender
from shardwise.weights.sync.rounds import Round
from shardwise.weights.sync.transfer import Stage, Transfer
from shardwise.weights.transport.choose import Opener
from shardwise.weights.transport.delta import DeltaLink
from shardwise.weights.transport.proof import ChecksumError, ProofLink
from shardwise.weights.transport.protocol import Snapshot
from shardwise.weights.transport.shelf import Shelf

log = logging.getLogger(__name__)


@dataclass
class Tally:
    bytes: int = 0
    transports: set[str] = field(default_factory=set)
    delta: bool = False


class Filler:
    """Carries out a transfer, with a shelf of `room` bytes."""

    def __init__(
        self, transfer: Transfer, opener: Opener, pieces_of: Callable[[m.Listing], Holding], room: int, *, verify: bool
    ) -> None:
        self._transfer, self._opener, self._pieces_of, self._verify = transfer, opener, pieces_of, verify
        self._reader, self._room = transfer.links.reader, room
        self._ranks = len(transfer.links.holders)
        self._detour: Detour | None = None
        self._fetched: Tally | None = None  # how the shelf was filled, unless it is spent
        self.up_to_date = all(holder.endpoint.revision for holder in transfer.links.holders)

    def fetch(self, lease: m.Lease, base: m.Stamp | None, relay: m.Listing | None) -> None:
        """Shelve the delta from `base`, and then as much as fits of what is read whole. `relay` is this reader's."""
        tally = self._fetch_delta(lease, base, relay)
        if self._reader.shelf.batches or not self.up_to_date:
            return
        stages = [stage for stage, _ in self._transfer.rounds]
        if not tally.delta and not relay:  # or the trainer's link would carry what relays can
            stages.insert(0, self._transfer.plain)
        self._with_live_links(partial(self._fetch_whole, stages, lease, tally))

    def prepare(self, lease: m.Lease, base: m.Stamp | None, relay: m.Listing | None) -> None:
        """Reach the holders first, so that most failures come before the first write."""
        if not self._fetch_delta(lease, base, relay).delta and not lease.relays:
            self._with_live_links(partial(self._transfer.plain.prepare, [self._opener] * self._ranks))

    def _with_live_links(self, work: Callable[[], object]) -> None:
        """Do `work`, and once more on new links if those that were kept since the last pull have died."""
        try:
            work()
        except ConnectionLostError:
            self._transfer.disconnect()
            work()

    def fill(self, lease: m.Lease) -> Tally:
        """Write the version that `prepare` was given."""
        tally, self._fetched = self._fetched, None
        assert tally
        snapshots = _snapshots(lease)
        tally.delta = tally.delta and self._patch(snapshots, tally)
        if not tally.delta and not (lease.relays and self._borrow(lease, snapshots, tally)):
            self._read(self._transfer.plain, snapshots, tally)
        for stage, each in self._transfer.rounds:
            each.begin()
            device.synchronize(self._reader.devices)
            self._read(stage, snapshots, tally)
            each.finish()
            device.synchronize(self._reader.devices)
        return tally

    def release_targets(self) -> None:
        """Before the reader's memory moves or is unmapped."""
        self._drop_detour()
        self._clear_shelf()
        self._transfer.release_targets()

    def aim_at(self, description: Description, rounds: list[Round]) -> None:
        """After it has moved."""
        self._transfer.aim_at(description, rounds)

    def close(self) -> None:
        self._drop_detour()
        self._clear_shelf()
        self._transfer.disconnect()

    def _clear_shelf(self) -> None:
        self._reader.shelf.clear()
        self._fetched = None

    def _fetch_delta(self, lease: m.Lease, base: m.Stamp | None, relay: m.Listing | None) -> Tally:
        """Begin a shelf for this version, with the delta if there is one; or go on with the one that a fetch began."""
        shelf = Shelf(str(lease.stamp), str(base))
        if self._fetched and (self._reader.shelf.stamp, self._reader.shelf.base) == (shelf.stamp, shelf.base):
            return self._fetched
        self._clear_shelf()
        self._reader.shelf = shelf
        tally = Tally(delta=bool(lease.base_slots) and self.up_to_date)
        if tally.delta:
            self._with_live_links(partial(self._receive_delta, lease, relay, tally))
        self._fetched = tally
        return tally

    def _receive_delta(self, lease: m.Lease, relay: m.Listing | None, tally: Tally) -> None:
        self._reader.shelf.clear()
        self._transfer.plain.prepare([DeltaLink] * self._ranks)
        with contextlib.closing(Lender(lease, relay, self._reader)) as lender:
            self._reader.shelf.borrow = lender
            tally.bytes = self._transfer.plain.fetch(DeltaLink, _snapshots(lease), self._room)
        if lender.crossed:
            tally.transports.add("relay")
        if tally.bytes > lender.crossed:
            tally.transports.add("tcp")

    def _fetch_whole(self, stages: list[Stage], lease: m.Lease, tally: Tally) -> None:
        """Only over TCP: the other transports are about as fast as a copy from the shelf."""
        shelf = self._reader.shelf
        shelf.batches.clear()
        if all(stage.prepare([self._opener] * self._ranks) <= {"tcp"} for stage in stages):
            for stage in stages:
                tally.bytes += stage.fetch(self._opener, _snapshots(lease), max(0, self._room - shelf.nbytes))

    def _patch(self, snapshots: list[Snapshot], tally: Tally) -> bool:
        """False if all must be read instead. A delta is never tried twice, as its steps would add up."""
        openers = [DeltaLink] * self._ranks
        try:
            self._transfer.plain.prepare(openers)
            crossed = self._transfer.plain.run(openers, snapshots)
        except ChecksumError as error:
            log.warning("the weights had changed since the last pull, so all are read again: %s", error)
        except ConnectionLostError as error:
            log.warning("a delta broke off, so all weights are read again: %s", error)
        else:
            if crossed:
                tally.bytes += crossed
                tally.transports.add("tcp")
            return True
        self._transfer.disconnect()
        return False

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


def _snapshots(lease: m.Lease) -> list[Snapshot]:
    bases: Sequence[int | None] = lease.base_slots or [None] * len(lease.slots)
    return [Snapshot(slot, base) for slot, base in zip(lease.slots, bases, strict=True)]
