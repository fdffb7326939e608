"""Turn a state into pieces, and views of the memory that holds them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn
from torch.distributed.tensor import DTensor

from shardwise.errors import InputError, LayoutError
from shardwise.weights import device
from shardwise.weights.adapters import experts, huggingface
from shardwise.weights.adapters.dtensor import local_shards
from shardwise.weights.adapters.megatron import MegatronModel
from shardwise.weights.adapters.megatron.refusals import check_not_split
from shardwise.weights.adapters.module import plain_names, reshard, stored_tensors, unwrap
from shardwise.weights.adapters.shard import BlockScaled, Shard, State
from shardwise.weights.layout import Box, Piece

Rename = Callable[[str], str | None]
"""Gives the logical name for a name in the state, or None to leave that tensor out."""


@dataclass
class Description:
    pieces: list[Piece] = field(default_factory=list)
    views: list[torch.Tensor] = field(default_factory=list)
    keys: list[tuple[str, ...]] = field(default_factory=list)  # what the state calls each piece's tensor
    quantised: dict[int, BlockScaled] = field(default_factory=dict)  # by position in `pieces`

    def view(self, position: int, box: Box) -> torch.Tensor:
        """The memory of `box`, which lies in the piece at `position`."""
        return cut(self.views[position], box.within(self.pieces[position].box))

    def plain_positions(self) -> list[int]:
        """Of the pieces that are not quantised."""
        return [position for position in range(len(self.pieces)) if position not in self.quantised]

    def extend(self, other: "Description") -> None:
        if twice := {piece.name for piece in self.pieces} & {piece.name for piece in other.pieces}:
            raise LayoutError(f"two tensors are called {min(twice)}")
        other.check_unquantised()
        self.pieces += other.pieces
        self.views += other.views
        self.keys += other.keys

    def check_writable(self) -> None:
        for piece, view in zip(self.pieces, self.views, strict=True):
            if view.numel() and any(n > 1 and not step for n, step in zip(view.shape, view.stride(), strict=True)):
                raise LayoutError(f"{piece.name}: an expanded view cannot be filled, as its elements share memory")

    def check_in_memory(self) -> None:
        for piece, view in zip(self.pieces, self.views, strict=True):
            if view.is_meta:
                raise LayoutError(f"{piece.name} is on the meta device and has no memory")
            if view.numel() and not view.untyped_storage().nbytes():
                raise LayoutError(f"{piece.name} has had its memory freed")

    def check_unquantised(self) -> None:
        if self.quantised:
            raise InputError(f"{self.pieces[min(self.quantised)].name}: only a Subscriber takes a BlockScaled")


def cut(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    return tensor if tensor.shape == box.size else tensor[box.slices]


def counterpart(state: State) -> Any:
    """The transformers model whose files the state belongs with, if there is one."""
    if isinstance(state, MegatronModel):
        return state.counterpart
    return unwrap(state) if isinstance(state, nn.Module) and huggingface.is_pretrained(unwrap(state)) else None


def describe(
    state: State, rename: Rename | None = None, *, to_fill: bool = False, optimizer: Any = None
) -> Description:
    """Names of tensors that share their memory end up in one piece, the name in the model's files first.

    The keywords matter to a `MegatronModel`, which has several copies of a weight: one is read, and all are filled.
    """
    file_names = None
    if isinstance(state, nn.Module):
        reshard(state)
        if (model := counterpart(state)) is not None:
            file_names = huggingface.FileNames(model)
        if isinstance(state, MegatronModel):
            state = state.state_to_fill(optimizer) if to_fill else state.logical_state(optimizer)
        else:
            check_not_split(state)
            state = stored_tensors(state)
    if not isinstance(state, Mapping):
        raise InputError(f"a state is an nn.Module or a dict of tensors, not {type(state).__name__}")
    if odd := [name for name in state if not isinstance(name, str)]:
        raise InputError(f"the keys of a state are names, and {odd[0]!r} is not one")

    found: dict[object, tuple[Piece, torch.Tensor, BlockScaled | None]] = {}
    for name, logical in _logical_names(state, rename).items():
        for shard, quantised in _shards(name, state[name]):
            view = shard.tensor.detach()
            box = Box(tuple(shard.offset), tuple(view.shape))
            piece = Piece((logical,), tuple(shard.shape), box, device.dtype_name(view.dtype))
            memory = (view.untyped_storage()._cdata, view.storage_offset(), view.stride(), view.dtype, piece.shape, box)
            if memory in found:
                piece = replace(piece, names=(*found[memory][0].names, logical))
            found[memory] = piece, view, quantised

    description = Description()
    for piece, view, quantised in found.values():
        if quantised:
            if len(piece.shape) != 2:
                raise LayoutError(f"{piece.name}: a BlockScaled holds a matrix; give each expert its own")
            description.quantised[len(description.pieces)] = quantised
        for part, part_view in _logical_parts(piece, view, file_names):
            description.pieces.append(part)
            description.views.append(part_view)
            description.keys.append(piece.names)
    return description


def _logical_names(state: Mapping[str, object], rename: Rename | None) -> dict[str, str]:
    origins: dict[str, str] = {}
    for name, plain in plain_names(state).items():
        logical = rename(plain) if rename else plain
        if logical in origins:
            raise LayoutError(f"{origins[logical]} and {name} would both be called {logical}")
        if logical is not None:
            origins[logical] = name
    return {name: logical for logical, name in origins.items()}


def _shards(name: str, value: object) -> Iterator[tuple[Shard, BlockScaled | None]]:
    if isinstance(value, DTensor):
        yield from ((shard, None) for shard in local_shards(name, value))
    elif isinstance(value, torch.Tensor):
        yield from _shards(name, Shard(value, value.shape, (0,) * value.ndim))
    elif isinstance(value, Shard):
        tensor = value.tensor
        if not isinstance(tensor, torch.Tensor) or isinstance(tensor, DTensor) or tensor.layout != torch.strided:
            raise LayoutError(f"{name}: only dense, local tensors can be moved")
        yield value, None
    elif isinstance(value, BlockScaled):
        yield from ((shard, value) for shard, _ in _shards(name, value.weight))
    elif isinstance(value, list | tuple) and all(isinstance(item, Shard | BlockScaled) for item in value):
        for item in value:
            yield from _shards(name, item)
    else:
        raise InputError(f"{name}: expected a tensor, a Shard or a list of Shards, not {type(value).__name__}")


def _logical_parts(
    piece: Piece, view: torch.Tensor, file_names: huggingface.FileNames | None
) -> Iterator[tuple[Piece, torch.Tensor]]:
    if not experts.is_stacked(piece.name, piece.shape):
        yield _also_named(piece, [file_names.of(name) for name in piece.names] if file_names else []), view
        return
    for part in experts.unstack(piece):
        names = []
        if file_names:
            names = [file_names.of_expert(piece.name, part.expert, part.matrix) or file_names.of(part.piece.name)]
        yield _also_named(part.piece, names), view[part.place.slices][0]


def _also_named(piece: Piece, preferred: list[str]) -> Piece:
    return replace(piece, names=tuple(dict.fromkeys([*preferred, *piece.names]))) if preferred else piece
