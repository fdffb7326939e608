"""Fan-out: readers serve the version that they hold to the readers that asked after them.

The catalog puts the readers of a version in order. A reader takes each piece from an earlier one
that holds the very same piece: one on its own host if it can, else its parent in a binary tree.
"""

import threading
from collections import defaultdict
from collections.abc import Callable

from shardwise.errors import SyncError
from shardwise.weights.adapters.describe import Description
from shardwise.weights.layout import Copy, Holding, Kind, Piece
from shardwise.weights.sync import messages as m
from shardwise.weights.sync.transfer import Links, Stage, Transfer
from shardwise.weights.transport.choose import Opener
from shardwise.weights.transport.protocol import Holder, Snapshot, Source
from shardwise.weights.transport.server import Server
from shardwise.weights.transport.tcp import TcpLink


class RelayGate:
    """Lets others read this reader's tensors only while they hold one whole version."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._stamp: str | None = None
        self._finished = 0

    def shut(self) -> None:
        with self._changed:
            self._stamp = None

    def finish(self, attempt: int, holds: m.Stamp | None) -> None:
        with self._changed:
            self._finished, self._stamp = attempt, str(holds) if holds else None
            self._changed.notify_all()

    def __call__(self, snapshot: Snapshot, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._finished >= snapshot.attempt, seconds)
            if self._stamp != snapshot.stamp:
                raise SyncError("the relay does not hold that version")


def serve(description: Description, gate: RelayGate, ip: str, secret: bytes) -> tuple[Server, m.Offer]:
    plain = description.plain_positions()
    pieces = [description.pieces[position] for position in plain]
    server = Server(Source(pieces, [[description.views[position] for position in plain]], gate=gate), ip, secret)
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
                candidates = [owner for owner in owners[piece] if holders[owner[0]].endpoint.local] or owners[piece]
                index, position = candidates[(len(candidates) - 1) // 2]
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
