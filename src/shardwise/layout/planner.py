"""Work out the copies that fill one reader's pieces from a source layout."""

from collections import Counter, defaultdict
from difflib import get_close_matches
from typing import NamedTuple

from shardwise.errors import LayoutError, listed
from shardwise.layout.box import Box
from shardwise.layout.dtypes import DTYPES
from shardwise.layout.pieces import Holding, Layout, Piece

_MOST_SUGGESTIONS = 8


class Copy(NamedTuple):
    """Move `box` of a logical tensor from piece `source` of `holder` into piece `target` of the reader."""

    holder: int
    source: int
    target: int
    box: Box


class _Owner(NamedTuple):
    holder: int
    position: int
    piece: Piece


_Replicas = dict[Box, list[_Owner]]


def plan(source: Layout, target: Holding, reader: int = 0) -> list[Copy]:
    """Copies that write each element of `target` exactly once, or a `LayoutError` that names every fault.

    A box with several replicas is read from the one that this reader has asked least of. Ties go
    by `reader`, so that different readers prefer different replicas.
    """
    offered = _by_name(source)
    asked: Counter[int] = Counter()
    copies: list[Copy] = []
    missing: list[str] = []
    faults: list[str] = []
    for position, piece in enumerate(target):
        replicas = next((offered[name] for name in piece.names if name in offered), None)
        if replicas is None:
            missing.append(piece.name)
            continue
        if fault := _mismatch(replicas, piece):
            faults.append(fault)
            continue
        parts, holes = _cover(piece.box, replicas)
        if holes:
            faults.append(f"{piece.name}: no source holds {holes[0]}")
        for box, owners in parts:
            turn = reader % len(owners)
            owner = min(owners[turn:] + owners[:turn], key=lambda owner: asked[owner.holder])
            asked[owner.holder] += box.numel * owner.piece.itemsize
            copies.append(Copy(owner.holder, owner.position, position, box))
    if missing or faults:
        unused = offered.keys() - {name for piece in target for name in piece.names}
        raise LayoutError(_explain(list(dict.fromkeys(missing)), list(dict.fromkeys(faults)), sorted(unused)))
    return copies


def _by_name(source: Layout) -> dict[str, _Replicas]:
    offered: dict[str, _Replicas] = defaultdict(dict)
    for holder, holding in enumerate(source):
        for position, piece in enumerate(holding):
            for name in piece.names:
                offered[name].setdefault(piece.box, []).append(_Owner(holder, position, piece))
    return offered


def _mismatch(replicas: _Replicas, wanted: Piece) -> str | None:
    for owners in replicas.values():
        for _, _, piece in owners:
            if piece.shape != wanted.shape:
                return f"{wanted.name}: shape {piece.shape} in the source, {wanted.shape} in the target"
            if piece.dtype == wanted.dtype:
                continue
            have, want = DTYPES[piece.dtype], DTYPES[wanted.dtype]
            if not (have.floating and want.floating):
                return f"{wanted.name}: {piece.dtype} is never cast to {wanted.dtype}"
            if piece.rounded and not have.holds(want):
                return f"{wanted.name}: rounded to {piece.dtype} in the source, but the target holds {wanted.dtype}"
    return None


def _cover(wanted: Box, replicas: _Replicas) -> tuple[list[tuple[Box, list[_Owner]]], list[Box]]:
    """Disjoint parts of `wanted` with their owners, and the holes that nobody owns."""
    parts = []
    holes = [wanted] if wanted.numel else []
    for held, owners in replicas.items():
        remaining: list[Box] = []
        for hole in holes:
            if shared := hole.intersect(held):
                parts.append((shared, owners))
                remaining.extend(() if shared == hole else hole.without(shared))
            else:
                remaining.append(hole)
        holes = remaining
    return parts, holes


def _explain(missing: list[str], faults: list[str], unused: list[str]) -> str:
    lines = ["the source cannot fill the target, so nothing was written"]
    if missing:
        for position, name in enumerate(missing[:_MOST_SUGGESTIONS]):
            if nearest := get_close_matches(name, unused[:2000], n=1, cutoff=0.4):
                missing[position] = f"{name} (the source has {nearest[0]})"
        lines.append(f"missing from the source: {listed(missing, _MOST_SUGGESTIONS)}")
    if faults:
        lines.append(listed(faults))
    return "\n  ".join(lines)
