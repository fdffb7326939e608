"""Fan-out: readers serve the version that they hold to the readers that asked after them.

The catalog puts the readers of a version in order. A reader takes each piece from an earlier one
that holds the very same piece: one on its own host if it can, else its parent in a binary tree.
Deltas go the same way, as the publisher coded them, between readers that hold all the same pieces.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from shardwise.base.wire import Channel, Ok
from shardwise.errors import SyncError
from shardwise.weights.adapters.describe import Description
from shardwise.weights.layout import Copy, Holding, Kind, Piece
from shardwise.weights.sync import messages as m
from shardwise.weights.sync.transfer import Links, Stage, Transfer
from shardwise.weights.transport import delta_stream
from shardwise.weights.transport.address import Endpoint
from shardwise.weights.transport.choose import Opener
from shardwise.weights.transport.protocol import Holder, Reader, Snapshot, Source
from shardwise.weights.transport.server import Server
from shardwise.weights.transport.shelf import BatchDelta, Shelf
from shardwise.weights.transport.tcp import TcpLink

Candidate = TypeVar("Candidate")

log = logging.getLogger(__name__)


class RelayGate:
    """Lets others read this reader's tensors only while they hold one whole version."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._stamp: str | None = None
        self._finished = 0
        self._shelf = Shelf()

    def shut(self) -> None:
        with self._changed:
            self._stamp = None

    def finish(self, attempt: int, holds: m.Stamp | None, shelf: Shelf) -> None:
        with self._changed:
            self._shelf = shelf
            self._finished, self._stamp = attempt, str(holds) if holds else None
            self._changed.notify_all()

    def __call__(self, snapshot: Snapshot, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._finished >= snapshot.attempt, seconds)
            if self._stamp != snapshot.stamp:
                raise SyncError("the relay does not hold that version")

    def shelf(self, snapshot: Snapshot, seconds: float) -> Shelf:
        """What this reader has kept, once that attempt of its own has ended or the time is up."""
        with self._changed:
            self._changed.wait_for(lambda: self._finished >= snapshot.attempt, seconds)
            return self._shelf


def serve(description: Description, gate: RelayGate, ip: str, secret: bytes) -> tuple[Server, m.Offer]:
    plain = description.plain_positions()
    pieces = [description.pieces[position] for position in plain]
    views = [description.views[position] for position in plain]
    server = Server(Source(pieces, [views], gate=gate, shelf=gate.shelf), ip, secret)
    return server, m.Offer.of(server.endpoint, pieces)


class Detour:
    """The plain stage of a transfer, with pieces from other hosts taken from relays instead."""

    def __init__(self, transfer: Transfer, relays: list[m.Relay], pieces_of: Callable[[m.Listing], Holding]) -> None:
        ranks, description = transfer.links.holders, transfer.description
        self.listings = [relay.listing for relay in relays]
        holders = [Holder(f"relay {r.name}", r.listing.endpoint) for r in relays]
        owners: dict[Piece, list[tuple[int, int]]] = defaultdict(list)
        for index, listing in enumerate(self.listings):
            for position, piece in enumerate(pieces_of(listing)):
                owners[piece].append((index, position))

        borrowed: dict[int, Copy] = {}
        for copy in transfer.plain_copies:
            piece = description.pieces[copy.target]
            if copy.target not in borrowed and owners[piece] and not ranks[copy.holder].endpoint.local:
                index, position = _parent(owners[piece], lambda owner: holders[owner[0]].endpoint)
                held = Kind(piece.shape, piece.box, piece.dtype, piece.rounded)
                borrowed[copy.target] = Copy(len(ranks) + index, position, copy.target, piece.box, held)
        # The publisher's part comes first: it need not wait for anyone.
        copies = [*(copy for copy in transfer.plain_copies if copy.target not in borrowed), *borrowed.values()]
        self.borrows = bool(borrowed)
        self.links = Links([*ranks, *holders], transfer.links.reader)
        self._stage = Stage(self.links, description, copies)

    def run(self, opener: Opener, lease: m.Lease, snapshots: list[Snapshot]) -> tuple[int, set[str]]:
        openers = [opener] * len(snapshots) + [RelayLink] * len(lease.relays)
        used = self._stage.prepare(openers)
        at_relays = [Snapshot(stamp=str(lease.stamp), attempt=relay.attempt) for relay in lease.relays]
        return self._stage.run(openers, snapshots + at_relays), used


class RelayLink(TcpLink):
    name = "relay"


class Lender:
    """Takes deltas from a relay, if there is a fitting one, until it fails. All lanes share its one connection."""

    def __init__(self, lease: m.Lease, own: m.Listing | None, reader: Reader) -> None:
        alike = [
            relay
            for relay in lease.delta_relays
            if own and relay.listing.fingerprint == own.fingerprint and relay.listing.endpoint.revision
        ]
        self._relay = _parent(alike, lambda relay: relay.listing.endpoint) if alike else None
        self._reader = reader
        self._channel: Channel | None = None
        self._talking = threading.Lock()
        self.crossed = 0

    def __call__(self, keys: Sequence[bytes], room: int) -> list[BatchDelta]:
        with self._talking:
            if self._relay is None:
                return []
            try:
                deltas = self._ask(self._relay, list(keys), room)
            except SyncError as error:
                log.warning("a relay failed, so the delta is read from the publisher: %s", error)
                self._relay = None
                return []
            self.crossed += sum(map(delta_stream.crossed, deltas))
            return deltas

    def close(self) -> None:
        self._relay = None
        if self._channel:
            self._channel.close()

    def _ask(self, relay: m.Relay, keys: list[bytes], room: int) -> list[BatchDelta]:
        reader, shelf = self._reader, self._reader.shelf
        self._channel = self._channel or reader.dial(Holder(f"relay {relay.name}", relay.listing.endpoint))
        snapshot = Snapshot(stamp=shelf.stamp, attempt=relay.attempt)
        self._channel.call(
            delta_stream.LendDeltas(keys, snapshot, shelf.base, room, reader.patience), Ok, reader.patience
        )
        return list(delta_stream.receive(self._channel, room))


def _parent(earlier: list[Candidate], endpoint_of: Callable[[Candidate], Endpoint]) -> Candidate:
    """The next reader's parent in a binary tree of those on this host, or of all if none is here."""
    candidates = [each for each in earlier if endpoint_of(each).local] or earlier
    return candidates[(len(candidates) - 1) // 2]
