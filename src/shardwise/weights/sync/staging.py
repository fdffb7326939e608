"""The memory from which a publisher rank serves: two slots of copies, or its live shards."""

import logging
from collections.abc import Mapping
from typing import Literal, get_args

import torch
from msgspec.structs import replace

from shardwise.errors import InputError, listed
from shardwise.weights import device
from shardwise.weights.adapters.describe import Description
from shardwise.weights.layout import Piece
from shardwise.weights.layout.dtypes import DTYPES
from shardwise.weights.sync import arguments
from shardwise.weights.sync.messages import SLOTS, Mode
from shardwise.weights.transport.arena import adopt, allocate, lay_out
from shardwise.weights.transport.copying import CopyList
from shardwise.weights.transport.protocol import Source

StagedDtype = torch.dtype | str | Mapping[str, torch.dtype | str] | None
Slots = Literal["host", "device"]

log = logging.getLogger(__name__)


class ComputedIn(dict[str, torch.dtype]):
    """The dtypes in which the publisher's own model computes. A reader that holds more precision loses nothing."""


def staged_pieces(description: Description, dtype: StagedDtype) -> list[Piece]:
    """The pieces as they will be in a slot. Only floating-point ones change their dtype."""
    by_name = {name: _floating(each) for name, each in dtype.items()} if isinstance(dtype, Mapping) else {}
    for_all = None if dtype is None or isinstance(dtype, Mapping) else _floating(dtype)
    unused, pieces = set(by_name), []
    for piece, keys in zip(description.pieces, description.keys, strict=True):
        named = [name for name in (*piece.names, *keys) if name in by_name]
        unused.difference_update(named)
        staged, held = by_name[named[0]] if named else for_all, DTYPES[piece.dtype]
        if staged and held.floating:
            rounded = not DTYPES[staged].holds(held) and not isinstance(dtype, ComputedIn)
            piece = replace(piece, dtype=staged, rounded=rounded)
        pieces.append(piece)
    if unused:
        log.warning("dtype= names tensors that this rank does not hold: %s", listed(sorted(unused)))
    return pieces


def check_slots(slots: Slots, mode: Mode) -> None:
    arguments.one_of("slots", slots, get_args(Slots))
    if slots == "device" and mode != "staged":
        raise InputError('slots="device" needs mode="staged"; a direct push has no slots')
    if slots == "device" and device.current() == device.HOST:
        raise InputError('slots="device" needs an accelerator, and this process has none')


def slots_for(pieces: list[Piece], description: Description, slots: Slots) -> Source:
    """Both slots in one allocation, so that a reader needs one handle."""
    count, devices = SLOTS["staged"], device.accelerators(description.views)
    offsets, nbytes = lay_out([((slot, *piece.box.size), piece.nbytes) for slot in range(count) for piece in pieces])
    if slots == "device":
        arenas, memory = [], device.byte_buffer(nbytes, next(iter(devices), device.current()))
    else:
        arenas = [arena := allocate(nbytes)]
        memory = arena.bytes()
        if devices and (refusal := arena.pin(arena.address, next(iter(devices)))):
            log.warning("the staged slots cannot be pinned, so pushes are slower: %s", refusal)
    views = [
        memory[offset : offset + piece.nbytes].view(device.dtype_named(piece.dtype)).view(piece.box.size)
        for piece, offset in zip(pieces * count, offsets, strict=True)
    ]
    return Source(pieces, [views[slot * len(pieces) : (slot + 1) * len(pieces)] for slot in range(count)], arenas)


def copies_into(source: Source, description: Description, budget: int) -> list[CopyList]:
    """For each slot. Between devices a copy may pass through two temporaries, which `budget` limits."""
    most = budget // 2 if source.devices | device.accelerators(description.views) else None
    return [CopyList(zip(slot, description.views, strict=True), most) for slot in source.slots]


def live_source(description: Description) -> Source:
    return Source(description.pieces, [description.views], adopt(description.views))


def _floating(dtype: torch.dtype | str) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES or not DTYPES[name].floating:
        raise InputError(f"dtype must be a floating-point type, not {dtype!r}")
    return name
