"""The ledger as a service, on publisher rank 0."""

import threading

import msgspec

from shardwise.base import threads
from shardwise.base.wire import Channel, ConnectionLostError, Message, Ok, Refusal, decode
from shardwise.errors import ShardwiseError
from shardwise.weights.layout import Directory
from shardwise.weights.sync import messages as m
from shardwise.weights.sync.ledger import Ledger, RankRecord, ReaderRecord
from shardwise.weights.transport.connect import Listener, give_up_on_silence

_REPLY_SECONDS = 60.0
_LINGER_SECONDS = 10.0


class Catalog:
    def __init__(self, where: tuple[str, int], secret: bytes, world_size: int, mode: m.Mode) -> None:
        self._ledger = Ledger(world_size, mode)
        self._reader_channels: set[Channel] = set()
        self._listing = threading.Lock()
        self._directory: tuple[list[bytes], msgspec.Raw] | None = None
        self._listener = Listener(where, secret, self._serve)
        self.port = self._listener.port

    def check(self) -> None:
        """Raise if new peers can no longer join."""
        self._listener.failures.check()

    def close(self) -> None:
        """The address is free at once. Ranks that are a moment behind rank 0 still get their last answers."""
        self._listener.stop_accepting()
        self._ledger.close()
        for channel in self._reader_channels.copy():
            channel.stop_listening()
        if self._ledger.wait_for_ranks_to_leave(0):
            self._listener.close()
        else:
            threads.start("linger", self._linger, errors_to=self._listener.failures, daemon=False)

    def _linger(self) -> None:
        self._ledger.wait_for_ranks_to_leave(_LINGER_SECONDS)
        self._listener.close()

    def _serve(self, channel: Channel) -> None:
        give_up_on_silence(channel)
        join: m.JoinAsRank | m.JoinAsReader = channel.receive(m.JoinAsRank | m.JoinAsReader)
        if isinstance(join, m.JoinAsRank):
            rank = self._ledger.add_rank(join, channel.hung_up)
            try:
                channel.send(Ok())
                self._converse(channel, rank)
            finally:
                self._ledger.remove_rank(rank)
        else:
            reader, number = self._ledger.add_reader(join, channel.hung_up)
            self._reader_channels.add(channel)
            try:
                channel.send(m.Welcome(number))
                self._converse(channel, reader)
            finally:
                self._reader_channels.discard(channel)
                self._ledger.remove_reader(reader, cleanly=False)

    def _converse(self, channel: Channel, peer: RankRecord | ReaderRecord) -> None:
        request: Message | None = None
        while not isinstance(request, m.Leave):
            channel.set_timeout(None)
            request = channel.receive(m.RankRequest if isinstance(peer, RankRecord) else m.ReaderRequest)
            try:
                if isinstance(peer, RankRecord):
                    reply = self._for_rank(peer, request)
                else:
                    reply = self._for_reader(peer, request)
            except ConnectionLostError:
                raise
            except ShardwiseError as error:
                reply = Refusal.of(error)
            channel.set_timeout(_REPLY_SECONDS)
            channel.send(reply)

    def _for_rank(self, rank: RankRecord, request: Message | None) -> Message:
        match request:
            case m.Commit(version, slot):
                self._ledger.commit(rank, version, slot)
            case m.Reserve(wait):
                return m.Slot(self._ledger.reserve(rank, wait))
            case m.Withdraw(wait):
                self._ledger.withdraw(rank, wait)
            case m.AwaitReaders():
                self._ledger.await_readers(rank, request)
            case m.Offer():
                self._ledger.offer(rank, request)
            case m.Leave():
                self._ledger.remove_rank(rank)
        return Ok()

    def _for_reader(self, reader: ReaderRecord, request: Message | None) -> Message:
        match request:
            case m.Acquire():
                return self._ledger.acquire(reader, request)
            case m.Release():
                return m.Released(self._ledger.release(reader, request))
            case m.ListRanks():
                return self._list_ranks()
            case m.GetPieces(fingerprint):
                return m.EncodedPieces(self._ledger.pieces(fingerprint))
            case m.Offer():
                self._ledger.offer(reader, request)
            case m.Leave():
                self._ledger.remove_reader(reader, cleanly=True)
        return Ok()

    def _list_ranks(self) -> m.Ranks:
        offers = self._ledger.offers()
        holdings = [offer.pieces for offer in offers]
        with self._listing:
            if self._directory is None or self._directory[0] != holdings:
                directory = Directory.of(decode(each, m.Pieces).pieces for each in holdings)
                self._directory = holdings, msgspec.Raw(msgspec.msgpack.encode(directory))
            return m.Ranks([offer.endpoint for offer in offers], self._directory[1])
