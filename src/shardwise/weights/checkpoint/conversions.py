"""Describe a model's files in the terms of its modules, where transformers would convert them while loading.

A rename, a split, a join or a transpose only changes which bytes are which box, so nothing is moved.
"""

from collections import defaultdict
from itertools import accumulate
from typing import Any

from msgspec.structs import replace

from shardwise.errors import InputError
from shardwise.weights.adapters import experts, huggingface
from shardwise.weights.adapters.module import plain_names, stored_tensors
from shardwise.weights.checkpoint.stored import StoredFile, StoredPiece
from shardwise.weights.layout import Box, Piece


def in_model_terms(files: list[StoredFile], model: Any) -> list[StoredFile]:
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    rules = huggingface.loading_rules(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    tensors = stored_tensors(model)
    shapes = {huggingface.unadapted(name): tuple(tensors[key].shape) for key, name in plain_names(tensors).items()}

    converted: list[list[StoredPiece]] = [[] for _ in files]
    joins: dict[tuple[str, int], list[tuple[int, int, StoredPiece]]] = defaultdict(list)
    for holder, file in enumerate(files):
        for stored in file.stored:
            name, pattern = rename_source_key(stored.piece.name, renamings, converters, model.base_model_prefix, shapes)
            rule = by_pattern.get(pattern)
            steps = huggingface.steps_of(rule)
            if name not in shapes or steps in huggingface.EXPERT_STACKING:  # experts answer to their files' names
                converted[holder].append(stored)
            elif rule is None:
                stacked = experts.is_stacked(name, stored.piece.shape)
                converted[holder].append(_named(stored, name, *([] if stacked else [stored.piece.name])))
            elif steps == ["Concatenate"] and "*" not in pattern:
                joins[name, rule.operations[0].dim].append((rule.source_patterns.index(pattern), holder, stored))
            elif steps in (["Chunk"], ["Split"]) and len(rule.target_patterns) > 1:
                names = [name.replace(rule.target_patterns[0], target) for target in rule.target_patterns]
                converted[holder] += _split(stored, {each: shapes[each] for each in names}, rule.operations[0].dim)
            elif steps == ["Transpose"]:
                converted[holder].append(_named(_transposed(stored, rule.operations[0], shapes[name]), name))
            else:
                raise InputError(
                    f"{file.path}: transformers computes {name} from {stored.piece.name} ({', '.join(steps)}), so it "
                    "cannot be read in place; save the model again with save_pretrained(save_original_format=False)"
                )
    for (name, dim), parts in joins.items():
        start = 0
        for _, holder, stored in sorted(parts, key=lambda part: part[0]):
            at, box = dim % len(shapes[name]), stored.piece.box
            box = box.with_range(at, start, start := start + box.size[at])
            converted[holder].append(stored._replace(piece=Piece((name,), shapes[name], box, stored.piece.dtype)))
    return [file._replace(stored=stored) for file, stored in zip(files, converted, strict=True)]


def _named(stored: StoredPiece, *names: str) -> StoredPiece:
    return stored._replace(piece=replace(stored.piece, names=tuple(dict.fromkeys(names))))


def _split(stored: StoredPiece, shapes: dict[str, tuple[int, ...]], dim: int) -> list[StoredPiece]:
    *starts, total = accumulate((shape[dim] for shape in shapes.values()), initial=0)
    piece, at = stored.piece, dim % len(stored.piece.shape)
    if total != piece.shape[at]:
        raise InputError(f"{piece.name} has shape {piece.shape}, which does not divide into {list(shapes.values())}")
    parts = []
    for (name, shape), start in zip(shapes.items(), starts, strict=True):
        box = piece.box.with_range(at, 0, shape[at])
        skipped = start * stored.strides[at] * piece.itemsize
        parts.append(StoredPiece(Piece((name,), box.size, box, piece.dtype), stored.start + skipped, stored.strides))
    return parts


def _transposed(stored: StoredPiece, step: Any, wanted: tuple[int, ...]) -> StoredPiece:
    if step.check_dims and stored.piece.shape == wanted:
        return stored
    order = list(range(len(stored.strides)))
    order[step.dim0], order[step.dim1] = order[step.dim1], order[step.dim0]
    shape, strides = (tuple(each[at] for at in order) for each in (stored.piece.shape, stored.strides))
    return StoredPiece(replace(stored.piece, shape=shape, box=Box.whole(shape)), stored.start, strides)
