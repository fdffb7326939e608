"""What ranks and readers say to the catalog."""

from typing import Annotated, Literal, NamedTuple

import msgspec
import xxhash

from shardwise.base.wire import Message
from shardwise.weights.layout import Holding, Piece
from shardwise.weights.transport.address import Endpoint
from shardwise.weights.transport.protocol import Index, Seconds

Mode = Literal["staged", "direct"]
Outcome = Literal["copied", "untouched", "broken"]
Name = Annotated[str, msgspec.Meta(max_length=256)]
SLOTS: dict[Mode, int] = {"staged": 2, "direct": 1}


class Stamp(NamedTuple):
    """A version belongs to one life of a publisher: after a restart the same number may mean other weights."""

    life: str
    version: int

    def __str__(self) -> str:
        return f"{self.life}/{self.version}"


class Pieces(Message, frozen=True, tag="Pieces"):
    pieces: list[Piece]


class Listing(NamedTuple):
    endpoint: Endpoint
    fingerprint: str


class Offer(Message, frozen=True, tag="Offer"):
    """A holder's server and pieces. The catalog keeps the `Pieces` encoded, as they are smaller so."""

    endpoint: Endpoint
    pieces: bytes

    @staticmethod
    def of(endpoint: Endpoint, pieces: Holding) -> "Offer":
        return Offer(endpoint, msgspec.msgpack.encode(Pieces(list(pieces))))

    def listing(self) -> Listing:
        return Listing(self.endpoint, xxhash.xxh3_128_hexdigest(self.pieces))


# From a publisher rank


class JoinAsRank(Message, frozen=True, tag="JoinAsRank"):
    rank: Index
    world_size: Index
    mode: Mode
    token: Name = ""  # the same on each connection of one rank
    versions: dict[Index, Index] | None = None  # by slot: what a rank that comes back still holds


class Reserve(Message, frozen=True, tag="Reserve"):
    """Ask for a slot that may be overwritten."""

    wait: Seconds


class Slot(Message, frozen=True, tag="Slot"):
    index: Index


class Commit(Message, frozen=True, tag="Commit"):
    version: Index
    slot: Index


class Withdraw(Message, frozen=True, tag="Withdraw"):
    """Take back all of this rank's versions, after serving the pulls that wait for them."""

    wait: Seconds


class AwaitReaders(Message, frozen=True, tag="AwaitReaders"):
    version: Index
    readers: Index
    timeout: Seconds
    transport: str | None = None  # count only the readers that use this one


class Leave(Message, frozen=True, tag="Leave"):
    pass


RankRequest = Offer | Reserve | Commit | Withdraw | AwaitReaders | Leave


# From a reader


class JoinAsReader(Message, frozen=True, tag="JoinAsReader"):
    name: Name
    transport: Name
    holds: Stamp | None
    token: Name = ""  # the same on each connection of one reader


class Welcome(Message, frozen=True, tag="Welcome"):
    number: int  # readers prefer different replicas by it


class Acquire(Message, frozen=True, tag="Acquire"):
    version: Index | None
    exact: bool
    timeout: Seconds
    base: Stamp | None  # also lease this version, for a delta against it
    attempt: int
    ahead: bool = False  # only to fetch: the reader's tensors will not have the version after this attempt


class Relay(NamedTuple):
    """Another reader that has, or is fetching, the leased version."""

    name: str
    listing: Listing
    attempt: int


class Lease(Message, frozen=True, tag="Lease"):
    stamp: Stamp
    epoch: int  # changes whenever a rank's offer does
    slots: list[Index]  # by rank
    base_slots: list[Index] | None
    relays: list[Relay]  # in the order of their leases
    delta_relays: tuple[Relay, ...] = ()  # likewise: those that have, or are fetching, the delta from the base


class Release(Message, frozen=True, tag="Release"):
    outcome: Outcome
    keep: bool = False  # the lease goes on until another release, as the reader now uses the holder's memory


class Released(Message, frozen=True, tag="Released"):
    revoked: str | None  # the reason


class ListRanks(Message, frozen=True, tag="ListRanks"):
    pass


class Ranks(Message, frozen=True, tag="Ranks"):
    endpoints: list[Endpoint]
    directory: msgspec.Raw  # an encoded `Directory`, which the catalog makes once for all readers


class GetPieces(Message, frozen=True, tag="GetPieces"):
    fingerprint: str


class EncodedPieces(Message, frozen=True, tag="EncodedPieces"):
    pieces: bytes


ReaderRequest = Offer | Acquire | Release | ListRanks | GetPieces | Leave
