"""The trainer's side of a weight sync."""

import contextlib
import time
import weakref
from types import TracebackType
from typing import Self

import torch
import torch.distributed as dist

from shardwise.base import wire
from shardwise.base.sizes import DEFAULT_BUDGET, parse_budget
from shardwise.base.wire import Ok
from shardwise.errors import InputError, SyncError
from shardwise.weights import device
from shardwise.weights.adapters.describe import Rename
from shardwise.weights.adapters.shard import State
from shardwise.weights.adapters.watch import WatchedState
from shardwise.weights.sync import arguments, staging
from shardwise.weights.sync import messages as m
from shardwise.weights.sync.bucket.lives import launch_of_process_group
from shardwise.weights.sync.bucket.writer import BucketWriter, WriterOptions
from shardwise.weights.sync.catalog import Catalog
from shardwise.weights.sync.membership import Membership
from shardwise.weights.transport import address as addresses
from shardwise.weights.transport.copying import CopyList
from shardwise.weights.transport.group import GroupSender
from shardwise.weights.transport.protocol import Source
from shardwise.weights.transport.server import Server


class Publisher:
    """Offers this rank's shards to subscribers. Every trainer rank makes one, with the same address.

    Args:
        state: a module, or a dict from name to tensor, DTensor, `Shard` or list of `Shard`s.
        address: where rank 0 listens. With port 0 it picks one; read it from `.address`.
            Or the URL of a folder in object storage, to which each rank writes its part of each version.
        mode: `"staged"` copies the shards at each push. `"direct"` lets readers read them in
            place, so `reclaim` must come before they change.
        rank, world_size: by default those of `torch.distributed`, else 0 and 1.
        dtype: what floating-point tensors are staged in: one dtype, or a mapping by name.
        rename: gives a tensor's logical name, or None to leave it out.
        secret: shared by all processes, and needed off loopback. By default `$SHARDWISE_SECRET`.
        interface: the network interface to serve weights on. By default the one that reaches rank 0.
        group: a process group of the ranks and the readers, for `transport="group"`.
        lease_seconds: how long `push`, `reclaim` and `close` wait for a reader before revoking its lease.
        timeout: how long to wait for rank 0, at the start and whenever the link to it fails; or for a store.
        slots: where staged copies rest: in `"host"` memory, or on the `"device"`, from which they never cross to it.
        budget: a hard limit on the temporaries of a staged push.
        delta: with a URL, write only what has changed. Over a connection each subscriber chooses.
        full_every: with `delta`, one push in so many is written in full.
    """

    def __init__(
        self,
        state: State,
        address: str,
        *,
        mode: m.Mode = "staged",
        rank: int | None = None,
        world_size: int | None = None,
        dtype: staging.StagedDtype = None,
        rename: Rename | None = None,
        secret: str | bytes | None = None,
        interface: str | None = None,
        group: dist.ProcessGroup | None = None,
        lease_seconds: float = 60.0,
        timeout: float = 120.0,
        slots: staging.Slots = "host",
        budget: int | str = DEFAULT_BUDGET,
        delta: bool = False,
        full_every: int = 50,
    ) -> None:
        arguments.one_of("mode", mode, m.SLOTS)
        staging.check_slots(slots, mode)
        self._mode, self._dtype, self._slots, self._budget = mode, dtype, slots, parse_budget(budget)
        self._rank, self._world_size = _place(rank, world_size)
        self._lease_seconds = arguments.seconds("lease_seconds", lease_seconds)
        self._timeout = arguments.seconds("timeout", timeout)
        full_every = arguments.whole_number("full_every", full_every, least=1)
        self._watched = WatchedState(state, rename)
        self._watched.description.check_unquantised()
        staging.staged_pieces(self._watched.description, dtype)  # refuses a bad dtype now, not at the first push

        self._version = self._generation = -1
        self._source: Source | None = None
        self._server: Server | None = None
        self._copies: list[CopyList] = []
        self._devices: set[torch.device] = set()
        self._membership: Membership | None = None
        self._catalog: Catalog | None = None
        self._writer: BucketWriter | None = None
        self.address = address
        if arguments.names_a_store(address):
            arguments.refuse_with_a_store({'mode="direct"': mode == "direct", "group=": group is not None})
            options = WriterOptions(
                rank=self._rank,
                world_size=self._world_size,
                launch=launch_of_process_group(self._world_size),
                full_every=full_every if delta else 1,
                slots=slots,
                budget=self._budget,
                timeout=self._timeout,
            )
            self._writer = BucketWriter(address, options)
        else:
            self._sender = GroupSender(group) if group else None
            self._connect(secret, interface)

    @property
    def own_address(self) -> str:
        """An address that gives only this publisher's versions, where `address` is a URL that others may write to."""
        return self._writer.own_address if self._writer else self.address

    def push(self, version: int) -> None:
        """Publish this rank's part of `version`, which exists once every rank has. Versions must rise."""
        version = arguments.whole_number("version", version)
        if version <= self._version:
            raise InputError(f"version {version} must be above {self._version}; to go back, make a new Publisher")
        if not self._writer:
            self._check_open()
        self._watched.refresh()
        if self._generation != self._watched.generation:
            self._follow_state()
        device.synchronize(self._devices)
        if self._writer:
            self._writer.push(version)
            self._version = version
            return
        slot = 0
        if self._mode == "staged":
            slot = self._ask(m.Reserve(self._lease_seconds), m.Slot, self._lease_seconds).index
            self._copies[slot].run_and_wait()
        self._ask(m.Commit(version, slot), Ok)
        self._version = version
        if self._sender:
            self._send_over_group(self._sender, version)

    def reclaim(self) -> None:
        """In direct mode, serve the pulls that are waiting or under way, then withdraw the version.

        Call it before the weights change or move. In staged mode it does nothing.
        """
        if self._mode == "direct":
            self._withdraw()

    def wait(self, version: int, readers: int = 1, timeout: float = 60.0) -> None:
        """Return once `readers` subscribers have `version` or a later one, or raise and name those that lag."""
        arguments.refuse_with_a_store({"wait()": self._writer is not None})
        timeout = arguments.seconds("timeout", timeout)
        version, readers = arguments.whole_number("version", version), arguments.whole_number("readers", readers)
        self._ask(m.AwaitReaders(version, readers, timeout), Ok, timeout)

    def close(self) -> None:
        """Serve the pulls that are waiting or under way, then stop."""
        try:
            with contextlib.suppress(SyncError):  # rank 0 may be gone, and with it every lease
                if self._membership:
                    self._membership.stop_rejoining()
                    self._withdraw()
        finally:
            self._shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.close()
        else:
            self._shut_down()

    def _connect(self, secret: str | bytes | None, interface: str | None) -> None:
        """Join the catalog, which rank 0 first starts."""
        ip, port = addresses.parse(self.address)
        serve_on = addresses.interface_ip(interface) if interface else None
        self._secret = addresses.secret_for(secret, ip, serve_on)
        if self._rank == 0:
            self._catalog = Catalog((ip, port), self._secret, self._world_size, self._mode)
            port = self._catalog.port
        self.address = addresses.join(ip, port)
        try:
            join = m.JoinAsRank(self._rank, self._world_size, self._mode)
            self._membership = Membership((ip, port), self._secret, join, self._timeout)
        except BaseException:
            self._shut_down()
            raise
        self._ip = serve_on or (ip if addresses.is_wildcard(ip) else self._membership.own_ip)
        weakref.finalize(self, self._membership.abandon).atexit = False

    def _follow_state(self) -> None:
        """Set up for where the shards are now. Staged slots outlive a move, so their readers notice nothing."""
        description = self._watched.description
        description.check_unquantised()
        self._devices = device.accelerators(description.views)
        if self._writer:
            self._writer.aim_at(description, staging.staged_pieces(description, self._dtype))
        elif self._mode == "direct":
            self._stop_serving()
            self._serve(staging.live_source(description))
            self._watched.accept_move()
        else:
            pieces = staging.staged_pieces(description, self._dtype)
            if self._source is None or self._source.pieces != pieces:
                self._stop_serving()
                self._serve(staging.slots_for(pieces, description, self._slots))
            assert self._source
            self._copies = staging.copies_into(self._source, description, self._budget)
        self._generation = self._watched.generation

    def _serve(self, source: Source) -> None:
        self._server = Server(source, self._ip, self._secret, self._sender)
        self._ask(m.Offer.of(self._server.endpoint, source.pieces), Ok)
        self._source = source

    def _stop_serving(self) -> None:
        if self._server:
            if self._membership:
                self._withdraw()
            self._server.close()
        self._server, self._source, self._copies = None, None, []

    def _send_over_group(self, sender: GroupSender, version: int) -> None:
        readers = sender.group.size() - self._world_size
        membership = self._check_open()
        deadline = time.monotonic() + self._lease_seconds + self._timeout
        try:
            with membership.channel() as channel:
                channel.send(m.AwaitReaders(version, readers, self._lease_seconds, "group"))
                sender.serve_until(lambda: channel.readable() or time.monotonic() > deadline)
                channel.receive(Ok)
        except BaseException:
            self._shut_down()  # a group that lost an exchange cannot be used again
            raise

    def _withdraw(self) -> None:
        self._ask(m.Withdraw(self._lease_seconds), Ok, 2 * self._lease_seconds)

    def _ask(self, request: m.RankRequest, expected: type[wire.Reply], wait: float = 0.0) -> wire.Reply:
        return self._check_open().ask(request, expected, wait)

    def _check_open(self) -> Membership:
        """Raise if this rank is closed, or if readers can no longer reach it."""
        if self._membership is None:
            raise InputError("this Publisher is closed")
        if self._catalog:
            self._catalog.check()
        if self._server:
            self._server.check()
        return self._membership

    def _shut_down(self) -> None:
        self._writer = None
        membership, self._membership = self._membership, None
        if membership:
            membership.close()
        self._stop_serving()
        catalog, self._catalog = self._catalog, None
        if catalog:
            catalog.close()


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    default = (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
    rank = arguments.whole_number("rank", default[0] if rank is None else rank)
    world_size = arguments.whole_number("world_size", default[1] if world_size is None else world_size)
    if rank >= world_size:
        raise InputError(f"rank {rank} does not exist in a world_size of {world_size}")
    return rank, world_size
