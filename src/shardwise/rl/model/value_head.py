"""Make a critic of a language model: one number for each place, and no logits."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.weights.checkpoint import safetensors

NAME = "score"  # as in transformers' classifiers, so that a reward model's head can start a critic


class _NoLogits(nn.Module):
    """Stands where the language model's head was, and lets the hidden states through."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = torch.empty(0, dtype=dtype)  # no parameter: some models only ask for its dtype

    def forward(self, states: Tensor) -> Tensor:
        return states


def remove_logits(model: Any) -> None:
    """Take the head off a language model."""
    model.set_output_embeddings(_NoLogits(model.get_output_embeddings().weight.dtype))


def attach(model: Any) -> None:
    """Give a language model on the meta device a value head in place of its own."""
    weight = model.get_output_embeddings().weight
    remove_logits(model)
    model.add_module(NAME, nn.Linear(weight.shape[1], 1, device="meta", dtype=weight.dtype))


def values(model: Any, states: Tensor) -> Tensor:
    """For hidden states of [tokens, width]. In fp32, as bf16 would round a value to two digits."""
    head = model.get_submodule(NAME)
    found: Tensor = (states.float() * head.weight.float()).sum(-1) + head.bias.float()
    return found


def stored_in(folder: Path, model: Any) -> set[str]:
    """The names of those of the head's tensors that the folder has, which only a one-label classifier's does."""
    shapes = {name: tuple(each.shape) for name, each in model.get_submodule(NAME).named_parameters(NAME)}
    pieces = [piece for file in safetensors.open_weights(folder) for piece in file.pieces]
    return {piece.name for piece in pieces if shapes.get(piece.name) == tuple(piece.shape)}
