"""Versions from a publisher that is running, read under its leases."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

import torch.distributed as dist

from shardwise.base import extras
from shardwise.errors import InputError, SyncError
from shardwise.weights.adapters.describe import Description
from shardwise.weights.sync import messages as m
from shardwise.weights.sync import relay as relaying
from shardwise.weights.sync.client import LEAST_PATIENCE, CatalogClient
from shardwise.weights.sync.feed import Arrival, Wanted
from shardwise.weights.sync.filling import Filler
from shardwise.weights.sync.rounds import Round, devices_of
from shardwise.weights.sync.transfer import Links, Transfer
from shardwise.weights.transport import address as addresses
from shardwise.weights.transport.choose import TRANSPORTS
from shardwise.weights.transport.lanes import Lanes
from shardwise.weights.transport.protocol import Reader
from shardwise.weights.transport.server import Server
from shardwise.weights.transport.shelf import Shelf

log = logging.getLogger(__name__)


class LiveFeed:
    """The arguments are a `Subscriber`'s."""

    def __init__(
        self,
        address: str,
        *,
        transport: str,
        delta: bool,
        verify: bool,
        relay: bool,
        name: str,
        secret: str | bytes | None,
        interface: str | None,
        group: dist.ProcessGroup | None,
    ) -> None:
        if (transport == "group") != (group is not None):
            raise InputError('group= and transport="group" go together')
        if transport == "nixl":
            extras.require("nixl", "nixl", 'transport="nixl"')
        self._transport, self._delta, self._verify, self._group = transport, delta, verify or delta, group
        self._name = name
        self._catalog = addresses.parse(address)
        self._interface_ip = addresses.interface_ip(interface) if interface else None
        self._secret = addresses.secret_for(secret, self._catalog[0], self._interface_ip)

        self._holds: m.Stamp | None = None
        self._attempt = 0
        self._filler: Filler | None = None
        self._planned_for: tuple[str, int] | None = None
        self._gate = relaying.RelayGate() if relay else None
        self._relay: tuple[Server, m.Offer] | None = None
        self._rounds: list[Round] = []
        self._layout: object = None  # all that the plan and the buffers depend on
        self._session = CatalogClient(self._catalog, self._secret, self._introduce, self._relay_offer)

    def aim_at(self, description: Description, rounds: list[Round], budget: int) -> None:
        """If the tensors have only moved, the plan, links and buffers are kept."""
        self._description, self._rounds = description, rounds
        devices = devices_of(description, rounds)
        layout = description.pieces, list(description.quantised), [each.pieces for each in rounds], devices
        if layout == self._layout:
            if self._filler:
                self._filler.aim_at(description, rounds)
            return
        if self._layout is None:
            self._session.join_if_there()
        else:
            self._stop_reading()
        lanes = Lanes(budget // 2 if self._delta else budget, devices)
        # Each lane may go over its share of the shelf by the batch that it is decoding.
        self._shelf_bytes = budget // 2 - lanes.count * lanes.batch_bytes if self._delta else lanes.spare
        self._reader = Reader(
            self._secret, self._catalog[0], lanes, devices, LEAST_PATIENCE, self._group, self._interface_ip
        )
        self._layout = layout

    def release_targets(self) -> None:
        self._holds, self._rounds = None, []
        self._stop_relaying()
        if self._filler:
            self._filler.release_targets()

    def fetch(self, wanted: Wanted) -> m.Stamp:
        with self._leased(wanted, ahead=True) as lease:
            with self._releasing_on_failure("untouched"):
                self._filler_for(lease).fetch(lease, self._base, self._listing)
                revoked = self._session.release(m.Release("untouched"))
            if revoked:
                self._disconnect()
                raise SyncError(f"the fetch of version {lease.stamp.version} failed: {_revoked(revoked)}")
        return lease.stamp

    def pull(self, wanted: Wanted, begin_writing: Callable[[m.Stamp], None]) -> Arrival:
        with self._leased(wanted) as lease:
            started = time.perf_counter()
            with self._releasing_on_failure("untouched"):
                filler = self._filler_for(lease)
                filler.prepare(lease, self._base, self._listing)
            with self._releasing_on_failure("broken"):
                self._holds = None
                begin_writing(lease.stamp)
                if self._gate:
                    self._gate.shut()
                tally = filler.fill(lease)
                revoked = self._session.release(m.Release("copied"))
            self._reader.shelf.clear(keep_deltas=bool(self._gate) and not revoked)
            if revoked:
                raise _revoked(revoked)
            self._holds = lease.stamp
        seconds, transport = time.perf_counter() - started, "+".join(sorted(tally.transports)) or "none"
        return Arrival(lease.stamp, tally.bytes, seconds, transport, tally.delta, self._verify)

    def close(self) -> None:
        self._session.close()
        self._stop_relaying()
        self._stop_reading()
        self._rounds = []

    @property
    def _base(self) -> m.Stamp | None:
        """The version that a delta would start from."""
        return self._holds if self._delta else None

    @property
    def _listing(self) -> m.Listing | None:
        return self._relay[1].listing() if self._relay else None

    @contextlib.contextmanager
    def _leased(self, wanted: Wanted, *, ahead: bool = False) -> Iterator[m.Lease]:
        """One attempt. However it ends, those who wait for this relay are told."""
        if self._relay:
            self._relay[0].check()
        self._reader.patience = self._session.patience = max(wanted.timeout, LEAST_PATIENCE)
        self._attempt += 1
        ask = m.Acquire(wanted.version, wanted.exact, wanted.timeout, self._base, self._attempt, ahead)
        try:
            yield self._session.acquire(ask)
        finally:
            if self._gate:
                self._gate.finish(self._attempt, self._holds, self._reader.shelf)

    @contextlib.contextmanager
    def _releasing_on_failure(self, outcome: m.Outcome) -> Iterator[None]:
        """A failure leaves the links in the middle of a stream. If the lease was revoked, that is its cause."""
        try:
            yield
        except BaseException as error:
            self._disconnect()
            revoked = None
            with contextlib.suppress(SyncError):
                revoked = self._session.release(m.Release(outcome))
            if revoked and isinstance(error, SyncError):
                raise _revoked(revoked) from error
            raise

    def _filler_for(self, lease: m.Lease) -> Filler:
        if self._filler is None or self._planned_for != (lease.stamp.life, lease.epoch):
            self._disconnect()
            self._filler = None
            ranks, directory = self._session.ranks()
            links = Links(ranks, self._reader)
            transfer = Transfer(links, directory, self._description, self._rounds, self._session.number)
            opener, pieces_of = TRANSPORTS[self._transport], self._session.pieces_of
            self._filler = Filler(transfer, opener, pieces_of, self._shelf_bytes, verify=self._verify)
            if self._delta and not self._filler.up_to_date:
                log.warning(
                    "the publisher runs an earlier shardwise, so every version is read whole; update it for deltas"
                )
            self._planned_for = lease.stamp.life, lease.epoch
        return self._filler

    def _introduce(self) -> m.JoinAsReader:
        return m.JoinAsReader(self._name, self._transport, self._holds)

    def _relay_offer(self, own_ip: str) -> m.Offer | None:
        if self._gate and not self._relay:
            self._relay = relaying.serve(self._description, self._gate, self._interface_ip or own_ip, self._secret)
        return self._relay[1] if self._relay else None

    def _disconnect(self) -> None:
        if self._filler:
            self._filler.close()

    def _stop_relaying(self) -> None:
        if self._gate:
            self._gate.finish(self._attempt, None, Shelf())
        if self._relay:
            self._relay[0].close()
        self._relay = None

    def _stop_reading(self) -> None:
        self._disconnect()
        self._reader.close()
        self._filler = None


def _revoked(reason: str) -> SyncError:
    return SyncError(f"the lease was revoked, as {reason}")
