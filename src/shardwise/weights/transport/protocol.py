"""What every transport does for a reader, and what a holder gives every transport."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, NamedTuple, Protocol

import msgspec
import torch

from shardwise.base.wire import Channel
from shardwise.weights import device
from shardwise.weights.layout import Holding
from shardwise.weights.transport import connect
from shardwise.weights.transport.address import Endpoint
from shardwise.weights.transport.arena import Arena
from shardwise.weights.transport.lanes import Lanes
from shardwise.weights.transport.packing import Read
from shardwise.weights.transport.shelf import Shelf

Index = Annotated[int, msgspec.Meta(ge=0)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e8)]

GATE_SHARE = 0.8  # of its patience that a reader waits at a relay, so that it hears the reason and not its own timeout


class Snapshot(msgspec.Struct, frozen=True, array_like=True):
    """Where one holder keeps the version that is being read."""

    slot: Index = 0
    base: Index | None = None  # the slot of the version that the reader has already
    stamp: str = ""  # names the version to a relay
    attempt: int = 0  # the relay's own pull that brings it


class Task(NamedTuple):
    lane: int | None  # None runs on the caller's thread
    run: Callable[[Snapshot], int]  # returns the bytes that crossed
    # Puts the start of what `run` needs on the reader's shelf, in at most that many bytes. Returns those that crossed.
    fetch: Callable[[Snapshot, int], int] | None = None
    nbytes: int = 0  # of the memory that it fills, if it can fetch


class Link(Protocol):
    """A reader's way to one holder."""

    name: str

    def prepare(self, reads: list[Read]) -> list[Task]:
        """Do all the work that does not depend on the version."""

    def interrupt(self) -> None:
        """Make running tasks fail soon. May be called from any thread."""

    def close(self) -> None: ...


class Holder(NamedTuple):
    """A holder, as its readers know it."""

    name: str
    endpoint: Endpoint


@dataclass
class Reader:
    """What the links of one reader share."""

    secret: bytes
    catalog_ip: str
    lanes: Lanes
    devices: set[torch.device]
    patience: float  # seconds that a holder may make no progress
    group: torch.distributed.ProcessGroup | None = None
    interface_ip: str | None = None
    nixl_agent: Any = None  # made by the first link that needs it
    shelf: Shelf = field(default_factory=Shelf)

    def dial(self, holder: Holder) -> Channel:
        where = holder.endpoint.ip or self.catalog_ip, holder.endpoint.port
        return connect.dial(where, self.secret, holder.name, self.patience)

    def close_nixl_agent(self) -> None:
        """Its links must be closed first. The next link makes another."""
        agent, self.nixl_agent = self.nixl_agent, None
        if agent:
            agent.close()

    def close(self) -> None:
        self.lanes.close()
        self.close_nixl_agent()


def _always_readable(snapshot: Snapshot, seconds: float) -> None:
    """A publisher's slots need no gate: the catalog's leases guard them."""


@dataclass
class Source:
    """The memory that a holder serves."""

    pieces: Holding
    slots: list[list[torch.Tensor]]  # for each slot, a view for each piece
    arenas: list[Arena] | None = None  # they hold every host view; None if readers cannot map the memory
    gate: Callable[[Snapshot, float], None] = _always_readable  # waits for the snapshot, or raises
    shelf: Callable[[Snapshot, float], Shelf] | None = None  # a relay's, once it has fetched for the snapshot

    def arena_of(self, address: int, nbytes: int) -> Arena | None:
        """The arena that holds all of these bytes, if one does."""
        for arena in self.arenas or ():
            if arena.contains(address) and arena.contains(address + nbytes - 1):
                return arena
        return None

    @cached_property
    def devices(self) -> set[torch.device]:
        """The accelerators that it lies on."""
        return device.accelerators(self.slots[0])
