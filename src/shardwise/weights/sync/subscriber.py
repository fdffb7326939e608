"""The generator's side of a weight sync."""

import itertools
import os
import socket
import threading
from dataclasses import dataclass
from types import TracebackType
from typing import Self

import torch.distributed as dist

from shardwise.base.sizes import DEFAULT_BUDGET, parse_budget
from shardwise.errors import DeadlineError, InputError, SyncError
from shardwise.weights import device
from shardwise.weights.adapters.describe import Rename
from shardwise.weights.adapters.shard import State
from shardwise.weights.adapters.watch import WatchedState
from shardwise.weights.sync import arguments, quantise
from shardwise.weights.sync.bucket.feed import BucketFeed
from shardwise.weights.sync.feed import Feed, Wanted
from shardwise.weights.sync.live import LiveFeed
from shardwise.weights.sync.messages import Stamp
from shardwise.weights.sync.rounds import StateWithRounds, devices_of
from shardwise.weights.transport.choose import TRANSPORTS

_made = itertools.count()


@dataclass(frozen=True)
class PullReport:
    """What a `pull` did.

    Args:
        bytes: that crossed the transports, also in a `fetch` before it.
        seconds: from the lease to its confirmation; waiting for the version is not counted.
        transport: such as `shm`, or `shm+tcp` if ranks were reached in different ways.
        delta: whether only changes were sent.
        verified: whether checksums were compared with the publisher's.
    """

    version: int
    bytes: int
    seconds: float
    transport: str
    delta: bool
    verified: bool


class Subscriber:
    """Fills `state` in place from a `Publisher`. It needs no process group, and may come and go.

    Args:
        state: a module, or a dict from name to tensor, DTensor, `Shard`, `BlockScaled` or a list of those two.
        address: the publisher's. It need not be there yet. From a URL, every pull takes deltas if it can, and verifies.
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
        self._budget = parse_budget(budget)
        self._feed: Feed
        if arguments.names_a_store(address):
            arguments.refuse_with_a_store(
                {f'transport="{transport}"': transport != "auto", "relay=True": relay, "group=": group is not None}
            )
            self._feed = BucketFeed(address)
        else:
            self._feed = LiveFeed(
                address,
                transport=transport,
                delta=delta,
                verify=verify,
                relay=relay,
                name=str(name or f"{socket.gethostname()}:{os.getpid()}:{next(_made)}")[:256],
                secret=secret,
                interface=interface,
                group=group,
            )
        self._state, self._watched = state, WatchedState(state, rename, to_fill=True)
        self._holds: Stamp | None = None
        self._closed = False
        self._one_at_a_time = threading.RLock()  # a fetch may come from another thread
        self._aimed_at: int | None = None  # the generation of the state that the feed writes to
        self._follow_state()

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
        with self._one_at_a_time:
            self._check_open()
            self._watched.refresh()
            if self._aimed_at != self._watched.generation:
                self._follow_state()
            return self._write(self._wanted(version, exact, timeout))

    def fetch(self, version: int | None = None, *, exact: bool = False, timeout: float = 60.0) -> int:
        """Wait for a version as `pull` does, and receive as much of it as fits the budget. Returns that version.

        No weight is written, so it may run on another thread while the engine serves.
        A `pull` of the same version then has less to do. Other calls wait for a fetch that is under way.
        """
        with self._one_at_a_time:
            self._check_open()
            self._watched.description.check_in_memory()
            if self._aimed_at is None:
                self._follow_state()
            return self._feed.fetch(self._wanted(version, exact, timeout)).version

    def close(self) -> None:
        with self._one_at_a_time:
            if not self._closed:
                self._closed = True
                self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("this Subscriber is closed")

    def _wanted(self, version: int | None, exact: bool, timeout: float) -> Wanted:
        if version is not None or exact:
            version = arguments.whole_number("version", version)
        return Wanted(version, bool(exact), arguments.seconds("timeout", timeout), self._holds)

    def _write(self, wanted: Wanted) -> PullReport:
        writing: Stamp | None = None

        def begin_writing(stamp: Stamp) -> None:
            nonlocal writing
            device.synchronize(self._devices)  # the engine may still be reading its weights
            writing, self._holds = stamp, None
            if isinstance(self._state, StateWithRounds):
                self._state.begin()

        try:
            arrival = self._feed.pull(wanted, begin_writing)
        except SyncError as error:
            if writing is None:
                raise
            kind = DeadlineError if isinstance(error, DeadlineError) else SyncError
            raise kind(
                f"the pull of version {writing.version} failed, and the weights are not whole until the next: {error}"
            ) from error
        self._holds = arrival.stamp
        return PullReport(arrival.stamp.version, *arrival[1:])

    def _follow_state(self) -> None:
        """Set up for where the tensors are now."""
        self._suspend()  # first, so that two scratch buffers never exist together
        description = self._watched.description
        description.check_writable()
        if isinstance(self._state, StateWithRounds):
            rounds, scratch_bytes = self._state.rounds(self._budget)
        else:
            rounds = quantise.rounds(description, self._budget)
            scratch_bytes = quantise.scratch_bytes(description, self._budget)
        self._devices = devices_of(description, rounds)
        self._feed.aim_at(description, rounds, self._budget - scratch_bytes)
        self._aimed_at = self._watched.generation

    def _suspend(self) -> None:
        """Let go of every address in the state's memory, which is about to be freed or has moved."""
        with self._one_at_a_time:
            self._holds = self._aimed_at = None
            self._feed.release_targets()
