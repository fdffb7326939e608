"""Weights that a model's config ties, while its files hold different values for them. transformers keeps both."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardwise.errors import InputError
from shardwise.weights.adapters import huggingface
from shardwise.weights.checkpoint.reading import FileSource, lanes_for
from shardwise.weights.checkpoint.stored import StoredFile
from shardwise.weights.layout import Box, Piece

_MOST_ELEMENTS_AT_ONCE = 1 << 20


def untie_what_differs(model: Any, files: list[StoredFile], budget: int) -> list[str]:
    """Give each such weight a parameter of its own, and return their names. `files` are in the model's terms."""
    differing = _differing(model, files, budget)
    for name, other in differing.items():
        tied = model.get_parameter(name)
        if not tied.is_meta or isinstance(tied, DTensor):  # an optimizer or FSDP2 may know the parameter already
            raise _cannot_untie(files, name, other)
        path, _, leaf = name.rpartition(".")
        model.get_submodule(path).register_parameter(leaf, nn.Parameter(torch.empty_like(tied), tied.requires_grad))
        del model.all_tied_weights_keys[name]
    return list(differing)


def refuse_what_differs(model: Any, files: list[StoredFile], budget: int) -> None:
    """For a state that only takes its names from `model`, and so cannot be untied through it."""
    for name, other in _differing(model, files, budget).items():
        raise _cannot_untie(files, name, other)


def _differing(model: Any, files: list[StoredFile], budget: int) -> dict[str, str]:
    """Each such weight, with the one that it is tied to."""
    stored = {name: piece for file in files for piece in file.pieces for name in piece.names}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    differing = {}
    for name, other in huggingface.tied_to(model).items():
        shared = name in parameters and parameters[name] is parameters.get(other)
        stored_apart = name in stored and other in stored and other not in stored[name].names
        if shared and stored_apart and not _are_equal(files, stored[name], stored[other], budget):
            differing[name] = other
    return differing


def _cannot_untie(files: list[StoredFile], name: str, other: str) -> InputError:
    return InputError(
        f"{files[0].path.parent} holds different values for {name} and {other}, which are one tensor in "
        "this model; build it with tie_word_embeddings=False"
    )


def _are_equal(files: list[StoredFile], one: Piece, other: Piece, budget: int) -> bool:
    if one.shape != other.shape:
        return False
    elements = max(1, min(_MOST_ELEMENTS_AT_ONCE, budget // 16))  # two fp32 copies take half the budget
    with lanes_for(budget // 2) as lanes:
        source = FileSource(files, lanes)
        return all(
            torch.equal(source.read(one.name, one.shape, box), source.read(other.name, other.shape, box))
            for box in Box.whole(one.shape).split(elements)
        )
