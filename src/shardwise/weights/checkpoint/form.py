"""The form of a model's weight files: which file has which tensor, and which boxes of the trained model each holds.

An export takes the form of the files that the run began with. It is the plan of the load, run backwards.
"""

import json
import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from shardwise.errors import InputError
from shardwise.weights import device
from shardwise.weights.adapters import experts, huggingface
from shardwise.weights.adapters.describe import Description, describe
from shardwise.weights.adapters.module import stored_tensors
from shardwise.weights.checkpoint import quantised, safetensors
from shardwise.weights.checkpoint.load import in_logical_terms, plan_load
from shardwise.weights.checkpoint.stored import StoredFile, StoredPiece
from shardwise.weights.layout import Box, Piece

NARROW_DTYPES = ("bfloat16", "float16")


class Part(msgspec.Struct, frozen=True, array_like=True):
    """A box of one of the model's tensors, and where its elements lie in a tensor of a file."""

    piece: Piece
    start: int  # in elements
    strides: tuple[int, ...]


class FileTensor(msgspec.Struct, frozen=True, array_like=True):
    name: str
    shape: tuple[int, ...]
    dtype: str
    parts: tuple[Part, ...]  # none, if the model has no use for it
    fp32_beside: tuple[str, ...] = ()  # it stays in fp32 when the rest of the model has one of these dtypes

    def piece(self, box: Box | None = None, dtype: str | None = None) -> Piece:
        return Piece((self.name,), self.shape, box or Box.whole(self.shape), dtype or self.dtype)

    def parts_in(self, box: Box, values: torch.Tensor) -> Description:
        """The model's boxes in a run of this tensor's elements, each with its place in the contiguous `values`."""
        strides = StoredPiece.row_major(self.piece(), 0).strides
        dim_of_stride = {stride: dim for dim, stride in enumerate(strides) if self.shape[dim] > 1}
        found = Description()
        for part in self.parts:
            corner = tuple(part.start // stride % length for stride, length in zip(strides, self.shape, strict=True))
            own = part.piece.box
            dims = {at: dim_of_stride[part.strides[at]] for at, length in enumerate(own.size) if length > 1}
            place = Box(corner, (1,) * len(corner))
            for at, dim in dims.items():
                place = place.with_range(dim, corner[dim], corner[dim] + own.size[at])
            if shared := place.intersect(box):
                for at, dim in dims.items():
                    first = own.offset[at] + shared.offset[dim] - corner[dim]
                    own = own.with_range(at, first, first + shared.size[dim])
                offset = values.storage_offset() + shared.within(box).start(strides)
                found.pieces.append(replace(part.piece, box=own, dtype=device.dtype_name(values.dtype)))
                found.views.append(values.as_strided(own.size, part.strides, offset))
        return found


class WeightFile(msgspec.Struct, frozen=True):
    name: str
    metadata: dict[str, str]
    tensors: list[FileTensor]


class Form(msgspec.Struct, frozen=True):
    files: list[WeightFile]
    index_name: str | None = None
    index_text: str = ""

    @property
    def tensors(self) -> list[FileTensor]:
        return [tensor for file in self.files for tensor in file.tensors]

    @property
    def untrained(self) -> list[FileTensor]:
        return [tensor for tensor in self.tensors if not tensor.parts]

    @property
    def dtype(self) -> str:
        """The one that most of the elements have."""
        elements: Counter[str] = Counter()
        for tensor in self.tensors:
            elements[tensor.dtype] += prod(tensor.shape)
        return elements.most_common(1)[0][0]

    def fits(self, trained: list[Piece]) -> bool:
        """Whether it has a place for each of these tensors, and needs no others."""
        wanted = [part.piece for tensor in self.tensors for part in tensor.parts]
        return _all_found(wanted, trained) and _all_found(trained, wanted)


def of_folder(folder: Path, model: Any) -> Form:
    """The form of a model's own files. `model` is built from them in bf16, and may be on the meta device.

    Raises what a load would, if the files cannot fill the model. Quantised files have the form of their bf16 release.
    """
    originals = quantised.open_dequantised(folder)
    target = describe(model)
    converted = in_logical_terms(originals, model)
    plan_load(converted, model, target.pieces)
    fp32_beside, expert_names = _fp32_beside(model, target), _expert_names(target)
    files = [
        WeightFile(
            os.path.relpath(str(original.path), folder),
            safetensors.read_header(original.path)[1],
            list(_tensors_of(original, in_model_terms, fp32_beside, expert_names)),
        )
        for original, in_model_terms in zip(originals, converted, strict=True)
        if original.stored  # or it had only scales
    ]
    entry = safetensors.entry_of(folder)
    if entry and safetensors.is_index(entry):
        text = _index_of(files) if any(file.quantised for file in originals) else entry.read_bytes().decode()
        return Form(files, str(entry.relative_to(folder)), text)
    return Form(files)


def of_checkpoint(trained: list[Piece], facts: dict[str, Any]) -> Form:
    """With no original to follow: one file, with the names that `save_pretrained` would choose."""
    fp32_in = {dtype: {*facts["buffers"], *facts.get("kept_in_fp32", {}).get(dtype, ())} for dtype in NARROW_DTYPES}
    dtypes = {name: piece.dtype for piece in trained for name in piece.names}
    stacked, restacked = [], set()
    for name, each in facts["stacked_in_files"].items():
        piece = Piece((name,), tuple(each["shape"]), Box.whole(each["shape"]), "float32")
        apart = StoredFile(Path(), [StoredPiece.row_major(piece, 0)]).with_experts_apart().stored
        parts = tuple(Part(stored.piece, stored.start // piece.itemsize, stored.strides) for stored in apart)
        stacked.append(FileTensor(each["name_in_files"], piece.shape, dtypes[parts[0].piece.name], parts))
        restacked |= {part.piece.name for part in experts.unstack(piece)}
    plain = {
        piece.name: whole_tensor(piece.name, piece, tuple(each for each in fp32_in if piece.name in fp32_in[each]))
        for piece in trained
        if restacked.isdisjoint(piece.names)
    }
    return Form([WeightFile(safetensors.SINGLE, {}, [*plain.values(), *stacked])])


def whole_tensor(name: str, trained: Piece, fp32_beside: tuple[str, ...] = ()) -> FileTensor:
    """The tensor that `trained` is a box of, as it is, under a name for a file."""
    whole = replace(trained, box=Box.whole(trained.shape))
    part = Part(whole, 0, StoredPiece.row_major(whole, 0).strides)
    return FileTensor(name, whole.shape, whole.dtype, (part,), fp32_beside)


def _index_of(files: list[WeightFile]) -> str:
    nbytes = sum(tensor.piece().nbytes for file in files for tensor in file.tensors)
    homes = {tensor.name: file.name for file in files for tensor in file.tensors}
    return json.dumps({"metadata": {"total_size": nbytes}, "weight_map": homes}, indent=2) + "\n"


def _fp32_beside(model: Any, target: Description) -> dict[str, tuple[str, ...]]:
    """For every name of every tensor of the model. Buffers, such as a router's bias, always keep their precision."""
    tensors = stored_tensors(model)
    always = {
        key for key, each in tensors.items() if each.dtype == torch.float32 or not isinstance(each, torch.nn.Parameter)
    }
    kept = {dtype: always | huggingface.kept_in_fp32(model, device.dtype_named(dtype)) for dtype in NARROW_DTYPES}
    return {
        name: tuple(dtype for dtype in NARROW_DTYPES if keys[0] in kept[dtype])
        for piece, keys in zip(target.pieces, target.keys, strict=True)
        for name in piece.names
    }


def _expert_names(target: Description) -> dict[str, tuple[str, ...]]:
    """From each name of a matrix in a stack of experts, to all of them: the files' own, and the model's."""
    unstacked = (piece for piece, keys in zip(target.pieces, target.keys, strict=True) if keys[0] not in piece.names)
    return {name: piece.names for piece in unstacked for name in piece.names}


def _tensors_of(
    original: StoredFile,
    converted: StoredFile,
    fp32_beside: dict[str, tuple[str, ...]],
    expert_names: dict[str, tuple[str, ...]],
) -> Iterator[FileTensor]:
    """Both describe the same file, so a part belongs to the tensor among whose bytes it starts."""
    stored = sorted(original.stored, key=lambda each: (each.start, each.piece.nbytes))
    starts = [each.start for each in stored]
    parts: list[list[Part]] = [[] for _ in stored]
    for piece, start, strides in converted.stored:
        names = tuple(name for name in piece.names if name in fp32_beside)
        if names and piece.nbytes:
            names = tuple(dict.fromkeys([*names, *expert_names.get(names[0], ())]))
            at = bisect_right(starts, start) - 1
            parts[at].append(Part(replace(piece, names=names), (start - starts[at]) // piece.itemsize, strides))
    for (piece, _, _), own in zip(stored, parts, strict=True):
        if own and sum(part.piece.box.numel for part in own) != piece.box.numel:
            raise InputError(f"{original.path}: {piece.name} has shape {piece.shape}, which is more than the model's")
        beside = fp32_beside[own[0].piece.name] if own else ()
        yield FileTensor(piece.name, piece.shape, piece.dtype, tuple(own), beside)


def _all_found(pieces: list[Piece], among: list[Piece]) -> bool:
    known = {(name, piece.shape) for piece in among for name in piece.names}
    return all(any((name, piece.shape) in known for name in piece.names) for piece in pieces)
