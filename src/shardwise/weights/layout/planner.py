"""Work out the copies that fill one reader's pieces from a source layout."""

from collections import defaultdict
from difflib import get_close_matches
from typing import NamedTuple

from shardwise.errors import LayoutError, listed
from shardwise.weights.layout.box import Box
from shardwise.weights.layout.directory import Directory, Kind, Spread
from shardwise.weights.layout.dtypes import DTYPES
from shardwise.weights.layout.pieces import Holding, Layout, Piece

_MOST_SUGGESTIONS = 8


class Copy(NamedTuple):
    """Move `box` of a logical tensor from piece `source` of `holder` into piece `target` of the reader."""

    holder: int
    source: int
    target: int
    box: Box
    held: Kind  # the source piece

    @property
    def nbytes(self) -> int:
        return self.box.numel * DTYPES[self.held.dtype].itemsize


class _Owner(NamedTuple):
    holder: int
    place: int  # in the spread
    kind: Kind
    nbytes: int


_Cover = list[tuple[Box, list[_Owner]]]


def plan(source: Layout | Directory, target: Holding, reader: int = 0) -> list[Copy]:
    """Copies that write each element of `target` exactly once, or a `LayoutError` that names every fault.

    A box with several replicas is read from the one that this reader has asked least of, for boxes with
    as many replicas. Ties go by `reader`, so that different readers prefer different replicas.
    """
    directory = source if isinstance(source, Directory) else Directory.of(source)
    covers: dict[object, _Cover | str] = {}  # the range arithmetic is the same for every layer
    asked: dict[int, dict[int, int]] = defaultdict(lambda: defaultdict(int))  # by count of replicas, then by holder
    copies: list[Copy] = []
    missing: list[str] = []
    faults: list[str] = []
    for position, piece in enumerate(target):
        name = next(filter(directory.tensors.__contains__, piece.names), None)
        if name is None:
            missing.append(piece.name)
            continue
        spread = directory.tensors[name][0]
        if (key := (spread, piece.shape, piece.box, piece.dtype)) not in covers:
            covers[key] = _cover(piece, directory.spreads[spread], directory.kinds, reader)
        if isinstance(cover := covers[key], str):
            faults.append(f"{piece.name}: {cover}")
            continue
        sources = directory.positions(name)
        for box, owners in cover:
            holder, index, kind, nbytes = owners[0]
            if len(owners) > 1:
                load = asked[len(owners)]
                holder, index, kind, nbytes = min(owners, key=lambda each: load[each[0]])
                load[holder] += nbytes
            copies.append(Copy(holder, sources[index], position, box, kind))
    if missing or faults:
        unused = directory.tensors.keys() - {name for piece in target for name in piece.names}
        raise LayoutError(_explain(list(dict.fromkeys(missing)), list(dict.fromkeys(faults)), sorted(unused)))
    return copies


def _cover(wanted: Piece, spread: Spread, kinds: list[Kind], reader: int) -> _Cover | str:
    """Disjoint parts of `wanted`, each with its owners in the reader's order; or what is wrong."""
    replicas: dict[Box, list[tuple[int, int, Kind]]] = defaultdict(list)
    for index, (holder, number) in enumerate(zip(*spread, strict=True)):
        if fault := _mismatch(kinds[number], wanted):
            return fault
        replicas[kinds[number].box].append((holder, index, kinds[number]))
    cover: _Cover = []
    holes = [wanted.box] if wanted.box.numel else []
    for held, owners in replicas.items():
        remaining: list[Box] = []
        for hole in holes:
            if shared := hole.intersect(held):
                turn, count = reader % len(owners), shared.numel
                ordered = owners[turn:] + owners[:turn]
                cover.append((shared, [_Owner(*each, count * DTYPES[each[2].dtype].itemsize) for each in ordered]))
                remaining.extend(() if shared == hole else hole.without(shared))
            else:
                remaining.append(hole)
        holes = remaining
    return f"no source holds {holes[0]}" if holes else cover


def _mismatch(held: Kind, wanted: Piece) -> str | None:
    if held.shape != wanted.shape:
        return f"shape {held.shape} in the source, {wanted.shape} in the target"
    if held.dtype == wanted.dtype:
        return None
    have, want = DTYPES[held.dtype], DTYPES[wanted.dtype]
    if not (have.floating and want.floating):
        return f"{held.dtype} is never cast to {wanted.dtype}"
    if held.rounded and not have.holds(want):
        return f"rounded to {held.dtype} in the source, but the target holds {wanted.dtype}"
    return None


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
