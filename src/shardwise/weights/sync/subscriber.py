"""The generator's side of a weight sync."""

import contextlib
import itertools
import os
import socket
import time
from dataclasses import dataclass
from types import TracebackType
from typing import Self

import torch.distributed as dist

from shardwise.base import extras
from shardwise.base.sizes import DEFAULT_BUDGET, parse_budget
from shardwise.errors import DeadlineError, InputError, SyncError
from shardwise.weights import device
from shardwise.weights.adapters.describe import Rename
from shardwise.weights.adapters.shard import State
from shardwise.weights.adapters.watch import WatchedState
from shardwise.weights.sync import arguments, quantise
from shardwise.weights.sync import messages as m
from shardwise.weights.sync import relay as relaying
from shardwise.weights.sync.client import CatalogClient
from shardwise.weights.sync.filling import Filler, Tally
from shardwise.weights.sync.transfer import Links, Round, Transfer
from shardwise.weights.transport import address as addresses
from shardwise.weights.transport.choose import TRANSPORTS
from shardwise.weights.transport.lanes import Lanes
from shardwise.weights.transport.protocol import Reader
from shardwise.weights.transport.server import Server

_LEAST_PATIENCE = 5.0
_made = itertools.count()


@dataclass(frozen=True)
class PullReport:
    version: int
    bytes: int  # that crossed the transports
    seconds: float  # from the lease to its confirmation; waiting for the version is not counted
    transport: str  # such as "shm", or "shm+tcp" if ranks were reached in different ways
    delta: bool
    verified: bool  # by checksums against the publisher


class Subscriber:
    """Fills `state` in place from a `Publisher`. It needs no process group, and may come and go.

    Args:
        state: a module, or a dict from name to tensor, DTensor, `Shard`, `BlockScaled` or a list of those two.
        address: the publisher's. It need not be there yet.
        budget: a hard limit on this reader's transfer buffers.
        transport: `"auto"`, `"shm"`, `"tcp"`, `"nixl"` or `"group"`.
        delta: receive only what changed, when a staged publisher still has our version. Implies `verify`.
        verify: compare checksums with the publisher after each pull.
        relay: serve our version to readers on other hosts, and take theirs. The tensors must then
            change only through `pull`.
        rename: gives a tensor's logical name, or None to leave it out.
        name: what `Publisher.wait` and the publisher's log call this reader.
        secret, interface, group: as for a `Publisher`.
    """

    def __init__(
        self,
        state: State,
        address: str,
        *,
        budget: int | str = DEFAULT_BUDGET,
        transport: str = "auto",
        delta: bool = False,
        verify: bool = False,
        relay: bool = False,
        rename: Rename | None = None,
        name: str | None = None,
        secret: str | bytes | None = None,
        interface: str | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        arguments.one_of("transport", transport, TRANSPORTS)
        if (transport == "group") != (group is not None):
            raise InputError('group= and transport="group" go together')
        if transport == "nixl":
            extras.require("nixl", "nixl", 'transport="nixl"')
        self._transport, self._delta, self._verify, self._group = transport, delta, verify or delta, group
        self._budget = parse_budget(budget)
        self._name = str(name or f"{socket.gethostname()}:{os.getpid()}:{next(_made)}")[:256]
        self._catalog = addresses.parse(address)
        self._interface_ip = addresses.interface_ip(interface) if interface else None
        self._secret = addresses.secret_for(secret, self._catalog[0], self._interface_ip)
        self._watched = WatchedState(state, rename)

        self._holds: m.Stamp | None = None
        self._attempt = 0
        self._closed = False
        self._filler: Filler | None = None
        self._planned_for: tuple[str, int] | None = None
        self._gate = relaying.RelayGate() if relay else None
        self._relay: tuple[Server, m.Offer] | None = None
        self._rounds: list[Round] = []
        self._wanted: object = None  # all that the plan and the buffers depend on
        self._follow_state()
        self._session = CatalogClient(self._catalog, self._secret, self._introduce, self._relay_offer)
        self._session.join_if_there()

    @property
    def version(self) -> int | None:
        """The version that the tensors hold, or None if they are not whole."""
        return self._holds.version if self._holds else None

    @property
    def whole(self) -> bool:
        """False before the first pull, and after a pull that failed part-way. The next pull repairs it."""
        return self._holds is not None

    def pull(self, version: int | None = None, *, exact: bool = False, timeout: float = 60.0) -> PullReport:
        """Copy in the newest version, once it is at least `version`; or with `exact`, that very version.

        `timeout` limits the wait for the version, and how long the transfer may then stand still.
        """
        if self._closed:
            raise InputError("this Subscriber is closed")
        if version is not None or exact:
            version = arguments.whole_number("version", version)
        timeout = arguments.seconds("timeout", timeout)
        if self._relay:
            self._relay[0].check()
        self._watched.refresh()
        if self._generation != self._watched.generation:
            self._suspend()
            self._follow_state()
        self._reader.patience = self._session.patience = max(timeout, _LEAST_PATIENCE)
        self._attempt += 1
        try:
            base = self._holds if self._delta else None
            lease = self._session.acquire(m.Acquire(version, bool(exact), timeout, base, self._attempt))
            started = time.perf_counter()
            tally = self._copy_under(lease)
        finally:
            if self._gate:
                self._gate.finish(self._attempt, self._holds)
        seconds, transport = time.perf_counter() - started, "+".join(sorted(tally.transports)) or "none"
        return PullReport(lease.stamp.version, tally.bytes, seconds, transport, tally.delta, self._verify)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._session.close()
            self._stop_relaying()
            self._stop_reading()
            self._rounds = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _copy_under(self, lease: m.Lease) -> Tally:
        touched = False
        try:
            filler = self._filler_for(lease)
            filler.prepare(lease)
            device.synchronize(self._reader.devices)  # the engine may still be reading its weights
            touched, self._holds = True, None
            self._begin_writing()
            if self._gate:
                self._gate.shut()
            tally = filler.fill(lease)
            revoked = self._session.release(m.Release("copied"))
        except BaseException as error:
            self._disconnect()
            revoked = None
            with contextlib.suppress(SyncError):
                revoked = self._session.release(m.Release("broken" if touched else "untouched"))
            if not touched or not isinstance(error, SyncError):
                raise
            if not revoked:
                kind = DeadlineError if isinstance(error, DeadlineError) else SyncError
                raise kind(_not_whole(lease, str(error))) from error
        if revoked:
            raise SyncError(_not_whole(lease, f"the lease was revoked, as {revoked}"))
        self._holds = lease.stamp
        return tally

    def _filler_for(self, lease: m.Lease) -> Filler:
        if self._filler is None or self._planned_for != (lease.stamp.life, lease.epoch):
            self._disconnect()
            self._filler = None
            ranks, directory = self._session.ranks()
            links = Links(ranks, self._reader)
            transfer = Transfer(links, directory, self._watched.description, self._rounds, self._session.number)
            self._filler = Filler(transfer, TRANSPORTS[self._transport], self._session.pieces_of, verify=self._verify)
            self._planned_for = lease.stamp.life, lease.epoch
        return self._filler

    def _follow_state(self) -> None:
        """Set up for where the tensors are now. If they have only moved, the plan, links and buffers are kept."""
        description = self._watched.description
        description.check_writable()
        self._rounds = []
        if self._filler:
            self._filler.drop_rounds()  # so that two scratch buffers never exist together
        self._rounds, scratch_bytes = self._plan_rounds()
        devices = device.accelerators([*description.views, *(view for each in self._rounds for view in each.landings)])
        wanted = description.pieces, list(description.quantised), [each.pieces for each in self._rounds], devices
        if wanted != self._wanted:
            if self._wanted is not None:
                self._stop_reading()
            lanes = Lanes(self._budget - scratch_bytes, devices)
            self._reader = Reader(
                self._secret, self._catalog[0], lanes, devices, _LEAST_PATIENCE, self._group, self._interface_ip
            )
        elif self._filler:
            self._filler.aim_at(description, self._rounds)
        self._wanted, self._generation = wanted, self._watched.generation

    def _plan_rounds(self) -> tuple[list[Round], int]:
        """What cannot be written in place, and the part of the budget that it takes."""
        description = self._watched.description
        return quantise.rounds(description, self._budget), quantise.scratch_bytes(description, self._budget)

    def _begin_writing(self) -> None:
        """Called once the version is leased and its holders are reached, before the first write of a pull."""

    def _introduce(self) -> m.JoinAsReader:
        return m.JoinAsReader(self._name, self._transport, self._holds)

    def _relay_offer(self, own_ip: str) -> m.Offer | None:
        if self._gate and not self._relay:
            ip = self._interface_ip or own_ip
            self._relay = relaying.serve(self._watched.description, self._gate, ip, self._secret)
        return self._relay[1] if self._relay else None

    def _disconnect(self) -> None:
        if self._filler:
            self._filler.close()

    def _suspend(self) -> None:
        """Let go of every address in the state's memory, which is about to be freed or has moved."""
        self._holds = None
        self._stop_relaying()
        if self._filler:
            self._filler.release_targets()

    def _stop_relaying(self) -> None:
        if self._gate:
            self._gate.finish(self._attempt, None)
        if self._relay:
            self._relay[0].close()
        self._relay = None

    def _stop_reading(self) -> None:
        self._disconnect()
        self._reader.close()
        self._filler = None


def _not_whole(lease: m.Lease, cause: str) -> str:
    return f"the pull of version {lease.stamp.version} failed, and the weights are not whole until the next: {cause}"
