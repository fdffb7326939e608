"""Take over a model's gated delta nets, so that whoever runs the model says which token follows which."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

KEYWORD = "shardwise_recur"


class DeltaShape(NamedTuple):
    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    taps: int  # of the convolution
    dtype: torch.dtype

    @property
    def channels(self) -> list[int]:
        """Of the queries, the keys and the values."""
        return [self.key_heads * self.key_width] * 2 + [self.value_heads * self.value_width]


class DeltaInputs(NamedTuple):
    """What a layer hands to its recurrence, before the convolution. Neighbouring heads of values share their keys."""

    query: Tensor  # these two are [rows, tokens, heads of keys, width]
    key: Tensor
    value: Tensor  # [rows, tokens, heads of values, width]
    decay: Tensor  # the logarithm of what the state keeps, in fp32; these two are [rows, tokens, heads of values]
    strength: Tensor  # with which the token is written into the state
    filters: tuple[Tensor, ...]  # for query, key and value, each [heads, width, taps]

    @property
    def shape(self) -> DeltaShape:
        (key_heads, key_width), (value_heads, value_width) = self.key.shape[2:], self.value.shape[2:]
        return DeltaShape(key_heads, value_heads, key_width, value_width, self.filters[0].shape[2], self.value.dtype)


Recur = Callable[[DeltaInputs], Tensor]
"""Convolves the inputs and applies the gated delta rule. The result has the shape of the values."""


class _Projected(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    gate: Tensor
    strength: Tensor  # these two before their activations
    decay: Tensor


def _project_apart(layer: Any, states: Tensor) -> _Projected:
    query, key, value = layer.in_proj_qkv(states).split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    query, key = (each.unflatten(-1, (-1, layer.head_k_dim)) for each in (query, key))
    value, gate = (each.unflatten(-1, (-1, layer.head_v_dim)) for each in (value, layer.in_proj_z(states)))
    return _Projected(query, key, value, gate, layer.in_proj_b(states), layer.in_proj_a(states))


def _project_interleaved(layer: Any, states: Tensor) -> _Projected:
    return _Projected(*layer.fix_query_key_value_ordering(layer.in_proj_qkvz(states), layer.in_proj_ba(states)))


_PROJECTIONS = {
    "Qwen3_5GatedDeltaNet": _project_apart,
    "Qwen3_5MoeGatedDeltaNet": _project_apart,
    "Qwen3NextGatedDeltaNet": _project_interleaved,
}


def layers_of(model: Any) -> list[Any]:
    """The gated delta nets of a kind that can be taken over."""
    known = [module for module in model.modules() if type(module).__name__ in _PROJECTIONS]
    return [layer for layer in known if layer.activation == "silu" and layer.conv1d.bias is None]


def take_over(model: Any) -> None:
    """From here on, a pass that is given a `Recur` under `KEYWORD` uses it."""
    for layer in layers_of(model):
        layer.forward = partial(_forward, layer)


def _forward(layer: Any, hidden_states: Tensor, *more: Any, **options: Any) -> Any:
    if options.get(KEYWORD) is None:
        return type(layer).forward(layer, hidden_states, *more, **options)
    projected = _PROJECTIONS[type(layer).__name__](layer, hidden_states)
    mixed = projected.query, projected.key, projected.value
    weights = layer.conv1d.weight[:, 0].split([layer.key_dim, layer.key_dim, layer.value_dim])
    inputs = DeltaInputs(
        *mixed,
        decay=-layer.A_log.float().exp() * softplus(projected.decay.float() + layer.dt_bias),
        strength=projected.strength.sigmoid(),
        filters=tuple(weight.unflatten(0, each.shape[2:]) for weight, each in zip(weights, mixed, strict=True)),
    )
    output = layer.norm(options[KEYWORD](inputs).flatten(0, 2), projected.gate.flatten(0, 2))
    return layer.out_proj(output.reshape(*hidden_states.shape[:2], -1))
