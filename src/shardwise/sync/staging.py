"""The memory from which a publisher rank serves: two slots of copies, or its live shards."""

import logging
from collections.abc import Mapping

import torch
from msgspec.structs import replace

from shardwise import device
from shardwise.adapters.describe import Description
from shardwise.errors import InputError, listed
from shardwise.layout import Piece
from shardwise.layout.dtypes import DTYPES
from shardwise.sync.messages import SLOTS
from shardwise.transport.arena import adopt, allocate_slots
from shardwise.transport.copying import CopyList
from shardwise.transport.protocol import Source

StagedDtype = torch.dtype | str | Mapping[str, torch.dtype | str] | None

log = logging.getLogger(__name__)


def staged_pieces(description: Description, dtype: StagedDtype) -> list[Piece]:
    """The pieces as they will be in a slot. Only floating-point ones change their dtype."""
    by_name = {name: _floating(each) for name, each in dtype.items()} if isinstance(dtype, Mapping) else {}
    for_all = None if dtype is None or isinstance(dtype, Mapping) else _floating(dtype)
    unused, pieces = set(by_name), []
    for piece, keys in zip(description.pieces, description.keys, strict=True):
        named = [name for name in (*piece.names, *keys) if name in by_name]
        unused.difference_update(named)
        staged, held = by_name[named[0]] if named else for_all, DTYPES[piece.dtype]
        pieces.append(
            replace(piece, dtype=staged, rounded=not DTYPES[staged].holds(held)) if staged and held.floating else piece
        )
    if unused:
        log.warning("dtype= names tensors that this rank does not hold: %s", listed(sorted(unused)))
    return pieces


def slots_for(pieces: list[Piece], description: Description) -> Source:
    arena, slots = allocate_slots(pieces, SLOTS["staged"])
    return Source(pieces, slots, [arena], pin=device.Pin(arena.bytes(), device.accelerators(description.views)))


def copies_into(source: Source, description: Description) -> list[CopyList]:
    return [CopyList(zip(slot, description.views, strict=True)) for slot in source.slots]


def live_source(description: Description) -> Source:
    return Source(description.pieces, [description.views], adopt(description.views))


def _floating(dtype: torch.dtype | str) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES or not DTYPES[name].floating:
        raise InputError(f"dtype must be a floating-point type, not {dtype!r}")
    return name
