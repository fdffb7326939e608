"""A publisher rank's connection to the catalog. If a link fails and heals, the rank comes back with its versions."""

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Iterator

from msgspec.structs import replace

from shardwise.base import threads, wire
from shardwise.base.wire import Channel, ConnectionLostError, Ok
from shardwise.errors import DeadlineError, SyncError
from shardwise.weights.sync import messages as m
from shardwise.weights.transport import address, connect

_RETRY_SECONDS = 0.05
_LEAST_PATIENCE = 2.0
_LOOK_SECONDS = 1.0


class Membership:
    def __init__(self, where: tuple[str, int], secret: bytes, join: m.JoinAsRank, timeout: float) -> None:
        """Join the catalog at `where`, waiting up to `timeout` for it to appear."""
        self._where, self._secret, self._join, self._timeout = where, secret, join, timeout
        self._token = secrets.token_hex(8)
        self._versions: dict[int, int] = {}  # by slot: those that readers may be given
        self._talking = threading.Lock()
        self._leaving = threading.Event()
        self._failures = threads.Failures(kind=SyncError)
        self._channel = self._connect_in_time(returning=False)
        self.own_ip: str = self._channel.socket.getsockname()[0]
        threads.start("rejoin", self._rejoin_while_idle, errors_to=self._failures)

    def ask(self, request: m.RankRequest, expected: type[wire.Reply], wait: float = 0.0) -> wire.Reply:
        """Send a request that the catalog may take `wait` seconds over, and return its reply."""
        patience = wait + max(self._timeout, _LEAST_PATIENCE)
        with self.channel() as channel:
            self._note_request(request)
            try:
                reply = channel.call(request, expected, patience)
            except ConnectionLostError:
                reply = self._reconnect().call(request, expected, patience)
            self._note_reply(request, reply)
        return reply

    @contextlib.contextmanager
    def channel(self) -> Iterator[Channel]:
        """A live connection, which nobody else uses meanwhile."""
        self._failures.check()
        with self._talking:
            yield self._reconnect() if self._channel.hung_up() else self._channel

    def stop_rejoining(self) -> None:
        """From here on a lost connection stays lost."""
        self._leaving.set()

    def abandon(self) -> None:
        """End the connection without waiting for anything."""
        self.stop_rejoining()
        self._channel.interrupt()

    def close(self) -> None:
        self.stop_rejoining()
        if self._talking.acquire(timeout=_LEAST_PATIENCE):
            try:
                with contextlib.suppress(SyncError):
                    self._channel.call(m.Leave(), Ok, _LEAST_PATIENCE)
            finally:
                self._talking.release()
        self._channel.close()

    def _note_request(self, request: m.RankRequest) -> None:
        """Forget the versions that this request ends, whether or not it is answered."""
        if isinstance(request, m.Withdraw | m.Offer):
            self._versions.clear()
        elif isinstance(request, m.Commit):
            self._versions.pop(request.slot, None)

    def _note_reply(self, request: m.RankRequest, reply: object) -> None:
        if isinstance(reply, m.Slot):  # it is about to be overwritten
            self._versions.pop(reply.index, None)
        elif isinstance(request, m.Commit):
            self._versions[request.slot] = request.version

    def _rejoin_while_idle(self) -> None:
        """Readers need this rank's versions also while the trainer calls nothing."""
        while not self._leaving.wait(_LOOK_SECONDS):
            with self._talking, contextlib.suppress(ConnectionLostError, DeadlineError):
                if self._channel.hung_up() and not self._leaving.is_set():
                    self._use(self._connect(_LEAST_PATIENCE, returning=True))

    def _reconnect(self) -> Channel:
        if self._leaving.is_set():
            raise ConnectionLostError(f"lost the connection to {self._channel.peer}")
        self._use(self._connect_in_time(returning=True))
        return self._channel

    def _use(self, channel: Channel) -> None:
        lost, self._channel = self._channel, channel
        lost.close()
        if self._leaving.is_set():  # by another thread, meanwhile
            channel.close()

    def _connect_in_time(self, *, returning: bool) -> Channel:
        """A new rank waits for a catalog that takes it. One that returns waits only for the link to heal."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                return self._connect(max(deadline - time.monotonic(), _LEAST_PATIENCE), returning=returning)
            except SyncError as error:
                if returning and not _may_pass(error):
                    raise SyncError(f"rank {self._join.rank} has lost its publisher: {error}") from None
                if time.monotonic() > deadline:
                    raise DeadlineError(f"rank {self._join.rank} gave up after {self._timeout:g} s: {error}") from None
            time.sleep(_RETRY_SECONDS)

    def _connect(self, patience: float, *, returning: bool) -> Channel:
        token = f"{self._token}/{os.getpid()}"  # a forked copy of this rank is not this rank
        join = replace(self._join, token=token, versions=dict(self._versions) if returning else None)
        channel = connect.dial(self._where, self._secret, f"publisher rank 0 at {address.join(*self._where)}", patience)
        try:
            channel.call(join, Ok, patience)
        except BaseException:
            channel.close()
            raise
        return channel


def _may_pass(error: SyncError) -> bool:
    return isinstance(error, ConnectionLostError | DeadlineError) and not isinstance(error, connect.NobodyListensError)
