"""The small objects that describe what a sync folder holds, and their bytes."""

import re
from typing import Annotated, NamedTuple, TypeVar

import msgspec
import numpy as np
import xxhash

from shardwise.errors import InputError, SyncError
from shardwise.weights.layout import Box, Piece

FORMAT = 1
TABLE = np.dtype([("size", "<u4"), ("changes", "<u4"), ("checksum", "<u8")])
"""A row for each tile. A size of 0 means that it is unchanged, and 0 changes that all its bytes are there."""

_OPENING = re.compile(rb"shardwise-sync (\d+)\n")
_CHECKSUM_BYTES = 8

Count = Annotated[int, msgspec.Meta(ge=0)]
Token = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{12}$")]
Record = TypeVar("Record")


class DamagedObjectError(SyncError):
    """Bytes do not match their checksum."""

    def __init__(self, where: str) -> None:
        super().__init__(f"{where} is damaged: it does not match its checksum")


class LifeRecord(msgspec.Struct, frozen=True):
    """One start of all the ranks of a publisher."""

    token: Token
    world_size: Count
    launch: str | None  # the same for the ranks of one process group


class VersionRecord(msgspec.Struct, frozen=True):
    """Is written once every rank's index is there, and so makes the version exist."""

    roots: Annotated[list[Count], msgspec.Meta(min_length=1)]  # by rank: the full version that its part builds on


class Cell(NamedTuple):
    """A box of a logical tensor, within one of a rank's pieces."""

    piece: Count
    box: Box


class Tiling(msgspec.Struct, frozen=True):
    """A rank's pieces in tiles. A tile's elements are those of its cells in turn, each in row-major order."""

    pieces: list[Piece]
    tiles: list[list[Cell]]

    def dtype(self, tile: int) -> str:
        return self.pieces[self.tiles[tile][0].piece].dtype

    def numel(self, tile: int) -> int:
        return sum(cell.box.numel for cell in self.tiles[tile])


class Push(NamedTuple):
    """What one rank wrote for one version. A push that failed and was repeated has another token."""

    version: Count
    token: Token


class IndexRecord(msgspec.Struct, frozen=True):
    """Describes one push's object of tiles."""

    chain: Annotated[list[Push], msgspec.Meta(min_length=1)]  # a full push, and each delta up to this one
    table: bytes
    tiling: bytes  # in MessagePack, for a full push. A reader that has seen these bytes need not plan again.


def pack(record: msgspec.Struct) -> bytes:
    content = b"shardwise-sync %d\n" % FORMAT + msgspec.msgpack.encode(record)
    return content + _checksum(content)


def unpack(data: bytes, kind: type[Record], where: str) -> Record:
    content, opening = data[:-_CHECKSUM_BYTES], _OPENING.match(data)
    if not opening or _checksum(content) != data[-_CHECKSUM_BYTES:]:
        raise DamagedObjectError(where)
    if int(opening[1]) != FORMAT:
        raise InputError(f"{where} has sync format {int(opening[1])}, and this shardwise reads {FORMAT}; upgrade it")
    return decode(content[opening.end() :], kind, where)


def decode(data: bytes, kind: type[Record], where: str) -> Record:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise SyncError(f"{where} is malformed: {error}") from None


def _checksum(content: bytes) -> bytes:
    return xxhash.xxh3_64_intdigest(content).to_bytes(_CHECKSUM_BYTES, "little")
