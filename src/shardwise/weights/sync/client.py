"""A reader's connection to the catalog. It outlives the publishers that it talks to."""

import contextlib
import os
import secrets
import time
from collections.abc import Callable

from msgspec.structs import replace

from shardwise.base import wire
from shardwise.base.wire import Channel, ConnectionLostError, Ok
from shardwise.errors import DeadlineError, SyncError
from shardwise.weights.layout import Directory, Holding
from shardwise.weights.sync import messages as m
from shardwise.weights.transport import address, connect
from shardwise.weights.transport.protocol import Holder

LEAST_PATIENCE = 5.0  # with a holder or the catalog, however short the wait for a version is
_RETRY_SECONDS = 0.05
_GRACE_SECONDS = 2.0  # for an answer to arrive, beyond the wait that the catalog was asked for


class CatalogClient:
    def __init__(
        self,
        where: tuple[str, int],
        secret: bytes,
        introduce: Callable[[], m.JoinAsReader],
        offer: Callable[[str], m.Offer | None],
    ) -> None:
        """`offer` is given our address towards the catalog, and says what this reader relays."""
        self._where, self._secret, self._introduce, self._offer = where, secret, introduce, offer
        self._token = secrets.token_hex(8)
        self._channel: Channel | None = None
        self._offered: m.Offer | None = None
        self._pieces: dict[str, Holding] = {}
        self.number = 0
        self.patience = _GRACE_SECONDS

    def join_if_there(self) -> None:
        """So that `Publisher.wait` can name a reader that has not pulled yet."""
        with contextlib.suppress(SyncError):
            self._join(_GRACE_SECONDS)

    def acquire(self, ask: m.Acquire) -> m.Lease:
        """Wait for a lease, from this publisher or from the one that takes its place."""
        deadline = time.monotonic() + ask.timeout
        while True:
            try:
                channel = self._channel or self._join(max(deadline - time.monotonic(), _GRACE_SECONDS))
                if (offer := self._offer(channel.socket.getsockname()[0])) and offer is not self._offered:
                    channel.call(offer, Ok, self.patience)
                    self._offered = offer
                left = max(deadline - time.monotonic(), 0.0)
                return channel.call(replace(ask, timeout=left), m.Lease, left + _GRACE_SECONDS)
            except ConnectionLostError as error:
                was_stale = self._channel is not None
                self._hang_up()
                if time.monotonic() >= deadline and not was_stale:
                    raise DeadlineError(f"no publisher answered in {ask.timeout:g} s: {error}") from None
            time.sleep(_RETRY_SECONDS)

    def release(self, release: m.Release) -> str | None:
        """Why the lease was revoked, if it was."""
        return self._ask(release, m.Released).revoked

    def ranks(self) -> tuple[list[Holder], Directory]:
        ranks = self._ask(m.ListRanks(), m.Ranks)
        self._pieces.clear()
        holders = [Holder(f"publisher rank {rank}", endpoint) for rank, endpoint in enumerate(ranks.endpoints)]
        return holders, wire.decode(bytes(ranks.directory), Directory)

    def pieces_of(self, listing: m.Listing) -> Holding:
        if listing.fingerprint not in self._pieces:
            encoded = self._ask(m.GetPieces(listing.fingerprint), m.EncodedPieces).pieces
            self._pieces[listing.fingerprint] = wire.decode(encoded, m.Pieces).pieces
        return self._pieces[listing.fingerprint]

    def close(self) -> None:
        with contextlib.suppress(SyncError):
            if self._channel:
                self._channel.call(m.Leave(), Ok, _GRACE_SECONDS)
        self._hang_up()

    def _join(self, patience: float) -> Channel:
        channel = connect.dial(self._where, self._secret, f"the publisher at {address.join(*self._where)}", patience)
        try:
            token = f"{self._token}/{os.getpid()}"  # a forked copy of this reader is another reader
            self.number = channel.call(replace(self._introduce(), token=token), m.Welcome, patience).number
        except BaseException:
            channel.close()
            raise
        self._channel = channel
        return channel

    def _ask(self, request: wire.Message, expected: type[wire.Reply]) -> wire.Reply:
        assert self._channel
        return self._channel.call(request, expected, self.patience)

    def _hang_up(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = self._offered = None
