"""Prove that a reader's memory has the holder's values, by comparing a checksum of each batch."""

import torch

from shardwise.base.wire import Channel, Message
from shardwise.errors import SyncError, listed
from shardwise.weights.transport.packing import Packed, Read
from shardwise.weights.transport.protocol import Index, Snapshot
from shardwise.weights.transport.routes import Route, RoutedLink, Routes


class Prove(Message, frozen=True, tag="Prove"):
    route: Index
    slot: Index


class Digests(Message, frozen=True, tag="Digests"):
    digests: list[int]


class ChecksumError(SyncError):
    pass


def serve_proof(request: Prove, routes: Routes, channel: Channel) -> None:
    route = routes.packed(request.route, request.slot)
    channel.send(Digests(_digests(route, routes.casts(request.route))))


def gather_comparable(packed: Packed, cast: bool) -> None:
    packed.gather()
    if cast:
        packed.unify_nans()


def is_cast(batch: list[Read]) -> bool:
    return batch[0].dtype != batch[0].target.dtype


class ProofLink(RoutedLink):
    """The holder casts to the reader's dtype first, so the proof covers the cast too."""

    def wire_dtype(self, read: Read) -> torch.dtype:
        return read.target.dtype

    def run(self, route: Route, snapshot: Snapshot) -> int:
        route.channel.set_timeout(self.reader.patience)
        route.channel.send(Prove(route.number, snapshot.slot))
        ours = _digests(route.packed, list(map(is_cast, route.reads)))
        self.compare(route, ours, route.channel.receive(Digests).digests)
        return 0

    def compare(self, route: Route, ours: list[int], theirs: list[int]) -> None:
        if ours != theirs:
            wrong = [batch for batch, a, b in zip(route.reads, ours, theirs, strict=False) if a != b]
            names = dict.fromkeys(read.name for batch in wrong for read in batch)
            raise ChecksumError(f"checksums differ from those of {self.holder.name}, among {listed(list(names))}")


def _digests(route: list[Packed], casts: list[bool]) -> list[int]:
    digests = []
    for packed, cast in zip(route, casts, strict=True):
        gather_comparable(packed, cast)
        digests.append(packed.digest())
    return digests
