"""Which versions exist and who is reading them. One lock covers all ranks, so a lease is all or nothing."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from shardwise.base.wire import ConnectionLostError
from shardwise.errors import DeadlineError, InputError, SyncError, listed
from shardwise.weights.sync import messages as m

_MOST_DEPARTED = 4096
_LOOK_SECONDS = 0.5  # between two looks at whether a waiting peer is still there

log = logging.getLogger(__name__)


@dataclass(eq=False)
class RankRecord:
    """One connection of a rank."""

    number: int
    hung_up: Callable[[], bool]
    present: bool = True


@dataclass(eq=False)
class ReaderRecord:
    """One connection of a reader."""

    name: str
    token: str
    hung_up: Callable[[], bool]
    transport: str
    holds: int | None = None
    listing: m.Listing | None = None  # if it relays
    pieces: bytes = b""
    attempt: int = 0
    ahead: bool = False  # its lease is only for a fetch
    step: tuple[int, ...] = ()  # the version and the base of the last delta that it was granted
    waiting: m.Acquire | None = None
    lease: m.Lease | None = None
    pinned: tuple[int, ...] = ()  # the versions that its lease protects
    revoked: str | None = None
    present: bool = True

    @property
    def heading_for(self) -> int | None:
        """The version that its tensors hold, or will when its pull ends."""
        return self.lease.stamp.version if self.lease and not self.ahead else self.holds


class Ledger:
    def __init__(self, world_size: int, mode: m.Mode) -> None:
        self._world_size, self._mode = world_size, mode
        self._life = secrets.token_hex(8)
        self._changed = threading.Condition()
        self._closed = False
        self._present: dict[int, RankRecord] = {}
        self._tokens: dict[int, str] = {}  # of every rank that has joined
        self._left: set[int] = set()
        self._offers: dict[int, m.Offer] = {}
        self._epoch = 0
        self._slots: dict[int, dict[int, int]] = {}  # version, rank, slot
        self._highest_whole = -1
        self._pushed = [-1] * world_size  # the last version of each rank
        self._readers: list[ReaderRecord] = []  # in the order of their latest leases
        self._departed: dict[str, ReaderRecord] = {}
        self._joined = 0

    def close(self) -> None:
        """Send waiting readers away, to look for the next publisher."""
        with self._changed:
            self._drop_dead_readers()
            self._closed = True
            self._changed.notify_all()

    # Ranks

    def add_rank(self, join: m.JoinAsRank, hung_up: Callable[[], bool]) -> RankRecord:
        """Admit a new rank, or take back one of this life whose connection had failed."""
        with self._changed:
            known = bool(join.token) and self._tokens.get(join.rank) == join.token
            if (earlier := self._present.get(join.rank)) and (known or earlier.hung_up()):
                self.remove_rank(earlier)
            if not known:
                self._check_newcomer(join)
            rank = self._present[join.rank] = RankRecord(join.rank, hung_up)
            self._tokens[join.rank] = join.token
            self._left.discard(join.rank)
            for slot, version in (join.versions or {}).items():
                self._slots.setdefault(version, {})[join.rank] = slot
                self._announce(version)
            return rank

    def remove_rank(self, rank: RankRecord) -> None:
        with self._changed:
            if rank.present:
                rank.present = False
                del self._present[rank.number]
                self._left.add(rank.number)
                self._forget(rank, self._versions_of(rank))
                # Every lease covers every rank, also one on a version that this rank was taking back.
                self._revoke(
                    [reader for reader in self._readers if reader.pinned], f"publisher rank {rank.number} left"
                )

    def wait_for_ranks_to_leave(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._present, seconds)

    def offer(self, holder: RankRecord | ReaderRecord, offer: m.Offer) -> None:
        with self._changed:
            _require_present(holder)
            if isinstance(holder, ReaderRecord):
                holder.listing, holder.pieces = offer.listing(), offer.pieces
            else:
                self._retire(holder, self._versions_of(holder), 0, "moved its memory")
                self._offers[holder.number] = offer
                self._epoch += 1

    def reserve(self, rank: RankRecord, seconds: float) -> int:
        with self._changed:
            _require_present(rank)
            held = {self._slots[version][rank.number]: version for version in self._versions_of(rank)}
            if free := set(range(m.SLOTS[self._mode])) - held.keys():
                return min(free)
            newest = self._newest()
            slot = min(held, key=lambda slot: (held[slot] == newest, held[slot]))
            self._retire(rank, [held[slot]], seconds, "needed its slot for a newer version")
            return slot

    def commit(self, rank: RankRecord, version: int, slot: int) -> None:
        with self._changed:
            _require_present(rank)
            if rank.number not in self._offers or slot >= m.SLOTS[self._mode]:
                raise SyncError(f"rank {rank.number} has offered no slot {slot}")
            overwritten = [old for old in self._versions_of(rank) if self._slots[old][rank.number] == slot]
            self._retire(rank, overwritten, 0, f"pushed version {version} without calling reclaim()")
            self._slots.setdefault(version, {})[rank.number] = slot
            self._pushed[rank.number] = version
            self._announce(version)

    def withdraw(self, rank: RankRecord, seconds: float) -> None:
        with self._changed:
            _require_present(rank)
            versions = self._versions_of(rank)

            def wanted() -> bool:
                requests = [reader.waiting for reader in self._readers if reader.waiting]
                live = list(filter(self._may_become_whole, versions))
                return not self._left and any(_satisfies(version, ask) for ask in requests for version in live)

            self._wait(rank, lambda: not wanted(), seconds)
            self._retire(rank, versions, seconds, f"took it back after waiting {seconds:g} s")
            self._changed.notify_all()

    def await_readers(self, rank: RankRecord, ask: m.AwaitReaders) -> None:
        def counted() -> list[ReaderRecord]:
            return [r for r in (*self._readers, *self._departed.values()) if ask.transport in (None, r.transport)]

        def ready() -> list[ReaderRecord]:
            return [reader for reader in counted() if reader.holds is not None and reader.holds >= ask.version]

        def enough() -> bool:
            if len(ready()) < ask.readers:
                return False
            self._drop_dead_readers()
            return len(ready()) >= ask.readers

        with self._changed:
            self._wait(rank, lambda: enough() or self._closed, ask.timeout)
            self._drop_dead_readers()
            if len(ready()) >= ask.readers:
                return
            behind = [reader for reader in counted() if reader in self._readers and reader not in ready()]
            reasons = [f"{r.name} has {'no version' if r.holds is None else f'version {r.holds}'}" for r in behind]
            if (absent := ask.readers - len(ready()) - len(behind)) > 0:
                reasons.append(f"{absent} not connected")
            ended = "when the publisher closed" if self._closed else f"after {ask.timeout:g} s"
            raise DeadlineError(
                f"{len(ready())} of {ask.readers} readers hold version {ask.version} {ended}: {listed(reasons, 32)}"
            )

    # Readers

    def add_reader(self, join: m.JoinAsReader, hung_up: Callable[[], bool]) -> tuple[ReaderRecord, int]:
        with self._changed:
            holds = join.holds.version if join.holds and join.holds.life == self._life else None
            reader = ReaderRecord(join.name, join.token, hung_up, join.transport, holds)
            # After a cut link, a reader can be back before this side has found its old connection dead.
            for earlier in [other for other in self._readers if join.token and other.token == join.token]:
                self.remove_reader(earlier, cleanly=False)
            self._departed.pop(join.name, None)
            self._readers.append(reader)
            self._joined += 1
            self._changed.notify_all()
            return reader, self._joined - 1

    def remove_reader(self, reader: ReaderRecord, *, cleanly: bool) -> None:
        """One that pulled and then closed, or was sent away, still counts as served; one that died does not."""
        with self._changed:
            if reader.present:
                reader.present = False
                self._readers.remove(reader)
                if (cleanly or self._closed) and reader.holds is not None:
                    self._departed[reader.name] = reader
                    if len(self._departed) > _MOST_DEPARTED:
                        del self._departed[next(iter(self._departed))]
                self._changed.notify_all()

    def acquire(self, reader: ReaderRecord, ask: m.Acquire) -> m.Lease:
        def passed() -> bool:
            return ask.exact and ask.version is not None and ask.version <= self._highest_whole

        with self._changed:
            _require_present(reader)
            reader.waiting, reader.lease, reader.pinned, reader.revoked = ask, None, (), None
            self._try_to_grant(reader)
            self._wait(reader, lambda: reader.lease or passed() or self._closed, ask.timeout)
            reader.waiting = None
            if reader.lease:
                return reader.lease
            self._changed.notify_all()
            if self._closed:
                raise ConnectionLostError("the publisher closed")
            if passed():
                raise SyncError(f"version {ask.version} is no longer there: {self._status()}")
            wanted = "no version" if ask.version is None else f"version {ask.version} has not"
            raise DeadlineError(f"{wanted} arrived in time: {self._status()}")

    def release(self, reader: ReaderRecord, release: m.Release) -> str | None:
        with self._changed:
            _require_present(reader)  # or its lease has protected nothing since it was dropped
            if reader.lease is None:
                raise SyncError("there is no lease to release")
            if release.outcome != "untouched":
                reader.holds = (
                    reader.lease.stamp.version if release.outcome == "copied" and not reader.revoked else None
                )
            if not release.keep:
                reader.lease, reader.pinned = None, ()
            self._changed.notify_all()
            return reader.revoked

    def offers(self) -> list[m.Offer]:
        with self._changed:
            return [self._offers[rank] for rank in sorted(self._offers)]

    def pieces(self, fingerprint: str) -> bytes:
        with self._changed:
            for reader in self._readers:
                if reader.listing and reader.listing.fingerprint == fingerprint:
                    return reader.pieces
            raise SyncError("that relay has left")

    # With the lock held

    def _check_newcomer(self, join: m.JoinAsRank) -> None:
        if join.versions is not None:
            raise SyncError(f"the publisher there is not the one that rank {join.rank} belonged to")
        if self._left:  # a newcomer belongs to the next life, and must not complete a version of this one
            raise SyncError(f"the publisher there has lost rank {min(self._left)}, and takes no new ranks")
        if (join.world_size, join.mode) != (self._world_size, self._mode) or join.rank >= self._world_size:
            raise InputError(
                f"rank {join.rank} has world_size={join.world_size} and mode={join.mode}, "
                f"but rank 0 has world_size={self._world_size} and mode={self._mode}"
            )
        if join.rank in self._present:
            raise InputError(f"rank {join.rank} of this publisher is already taken")

    def _wait(self, peer: RankRecord | ReaderRecord, condition: Callable[[], object], seconds: float) -> None:
        """Wait for `condition` or for the time to run out, but only while `peer` is there to be answered.

        The thread that waits here is the one that would otherwise read the end of that peer's connection.
        """
        deadline = time.monotonic() + seconds
        while True:
            left = deadline - time.monotonic()
            met = self._changed.wait_for(lambda: not peer.present or condition(), min(left, _LOOK_SECONDS))
            _require_present(peer)
            if met or left <= _LOOK_SECONDS:
                return
            if peer.hung_up():
                raise ConnectionLostError("the peer left while it waited")

    def _drop_dead_readers(self) -> None:
        if not self._closed:  # by then we have hung up on them ourselves
            for reader in [reader for reader in self._readers if reader.hung_up()]:
                self.remove_reader(reader, cleanly=False)

    def _announce(self, version: int) -> None:
        """Serve those who wait for `version`, if it is now whole."""
        if self._is_whole(version):
            self._highest_whole = max(self._highest_whole, version)
            # Granted here, not by their own threads, so that a reclaim cannot overtake them.
            for reader in [reader for reader in self._readers if reader.waiting]:
                self._try_to_grant(reader)
        self._changed.notify_all()

    def _is_whole(self, version: int) -> bool:
        return len(self._slots.get(version, ())) == self._world_size

    def _may_become_whole(self, version: int) -> bool:
        held = self._slots.get(version, {})
        return not self._is_whole(version) and all(
            rank in held or last < version for rank, last in enumerate(self._pushed)
        )

    def _newest(self) -> int | None:
        return max(filter(self._is_whole, self._slots), default=None)

    def _versions_of(self, rank: RankRecord) -> list[int]:
        return [version for version, ranks in self._slots.items() if rank.number in ranks]

    def _try_to_grant(self, reader: ReaderRecord) -> None:
        ask = reader.waiting
        assert ask
        version = ask.version if ask.exact else self._newest()
        if version is None or not self._is_whole(version) or not _satisfies(version, ask):
            return
        base = ask.base.version if ask.base and ask.base.life == self._life and self._mode == "staged" else None
        reader.pinned = (version, base) if base is not None and self._is_whole(base) else (version,)
        slots = [[self._slots[pinned][rank] for rank in range(self._world_size)] for pinned in reader.pinned]
        self._readers.remove(reader)
        base_slots = slots[1] if len(slots) > 1 else None
        relays, delta_relays = [], []
        for other in self._readers if reader.listing else ():
            if other.listing and other.heading_for == version:
                relays.append(m.Relay(other.name, other.listing, other.attempt))
            if other.listing and other.step == reader.pinned:
                delta_relays.append(m.Relay(other.name, other.listing, other.attempt))
        self._readers.append(reader)
        reader.waiting, reader.attempt, reader.ahead = None, ask.attempt, ask.ahead
        if base_slots:
            reader.step = reader.pinned
        stamp = m.Stamp(self._life, version)
        reader.lease = m.Lease(stamp, self._epoch, slots[0], base_slots, relays, tuple(delta_relays))

    def _retire(self, rank: RankRecord, versions: list[int], seconds: float, deed: str) -> None:
        """Grant no more leases on these versions, wait for those that exist, and revoke what is left."""

        def reading() -> list[ReaderRecord]:
            return [reader for reader in self._readers if any(version in versions for version in reader.pinned)]

        if versions:
            self._forget(rank, versions)
            self._wait(rank, lambda: not reading(), seconds)
            if late := reading():
                self._revoke(late, f"rank {rank.number} {deed}")

    def _forget(self, rank: RankRecord, versions: list[int]) -> None:
        for version in versions:
            self._slots[version].pop(rank.number)
            if not self._slots[version]:
                del self._slots[version]

    def _revoke(self, readers: list[ReaderRecord], reason: str) -> None:
        for reader in readers:
            log.warning("revoked the lease of %s on version %d: %s", reader.name, reader.pinned[0], reason)
            reader.pinned, reader.revoked = (), reason
        self._changed.notify_all()

    def _status(self) -> str:
        newest = self._newest()
        facts = ["no version is published" if newest is None else f"the newest is {newest}"]
        if pending := [version for version in self._slots if version > self._highest_whole]:
            late = [rank for rank in range(self._world_size) if rank not in self._slots[max(pending)]]
            facts.append(f"version {max(pending)} waits for rank {listed(late)}")
        if self._left:
            facts.append(f"rank {listed(sorted(self._left))} left")
        return "; ".join(facts)


def _require_present(peer: RankRecord | ReaderRecord) -> None:
    """A request may still come from a connection that a newer one has replaced. It must change nothing."""
    if not peer.present:
        raise ConnectionLostError("this connection has been given up")


def _satisfies(version: int, ask: m.Acquire) -> bool:
    return ask.version is None or version == ask.version or (version > ask.version and not ask.exact)
