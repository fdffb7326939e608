"""Which boxes of transformers' tensors each parameter of a `GPTModel` holds, by its own `sharded_state_dict()`."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise.errors import LayoutError, listed
from shardwise.weights.adapters.flat import flat_shards
from shardwise.weights.adapters.shard import Shard
from shardwise.weights.layout import Box

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_OUTSIDE_LAYERS = {
    "embedding.word_embeddings.weight": EMBEDDING,
    "output_layer.weight": HEAD,
    "decoder.final_layernorm.weight": "model.norm.weight",
}
# By the start of the key. Megatron gives norms the keys that they have when Transformer Engine fuses them.
_IN_A_LAYER = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "self_attention.linear_proj.": "self_attn.o_proj.",
    "self_attention.q_layernorm.": "self_attn.q_norm.",
    "self_attention.k_layernorm.": "self_attn.k_norm.",
    "mlp.linear_fc1.layer_norm_": "post_attention_layernorm.",
    "pre_mlp_layernorm.": "post_attention_layernorm.",
    "mlp.linear_fc2.": "mlp.down_proj.",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.experts.experts.linear_fc1.weight": "mlp.experts.gate_up_proj",
    "mlp.experts.experts.linear_fc2.weight": "mlp.experts.down_proj",
}
_QKV, _GATE_UP = "self_attention.linear_qkv.", "mlp.linear_fc1."
_LAYER_KEY = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.+)")

Shapes = Mapping[str, tuple[int, ...]]


class _FusedRows(NamedTuple):
    """Rows that one of Megatron's fused tensors gives to a logical one."""

    name: str
    total: int  # of the logical tensor
    source: int
    target: int
    length: int


class _Part(NamedTuple):
    name: str
    shape: tuple[int, ...]
    box: Box
    start: int  # in the flattened parameter, where each part is one unbroken range


@dataclass
class ParameterMap:
    """One parameter in logical terms. It also describes whatever has the same order: masters, moments."""

    key: str  # Megatron's name for it
    names: list[str] = field(default_factory=list)  # of its logical tensors, though this rank may hold none of one
    parts: list[_Part] = field(default_factory=list)

    def shards(self, values: torch.Tensor, start: int = 0) -> Iterator[tuple[str, Shard]]:
        """Views of `values`, which stand for the flattened parameter's elements from `start` on."""
        flat = values.detach().view(-1)
        for part in self.parts:
            first, end = max(start, part.start), min(start + len(flat), part.start + part.box.numel)
            if first < end:
                within = part.box.offset, part.box.size
                shards = flat_shards(flat[first - start : end - start], part.shape, first - part.start, within)
                yield from ((part.name, shard) for shard in shards)

    def padding(self, values: torch.Tensor, start: int = 0) -> torch.Tensor:
        """The end of such `values` that is in no box, as it pads the vocabulary."""
        return values.detach().view(-1)[max(0, sum(part.box.numel for part in self.parts) - start) :]


def map_parameters(model: Any, shapes: Shapes) -> dict[torch.Tensor, ParameterMap]:
    """`shapes` are those of the tensors of the same model in transformers."""
    owners = _Owners(model)
    maps = {parameter: ParameterMap(key) for key, parameter in model.named_parameters()}
    for sharded in _sharded_tensors(model):
        shape, held, bands = _place(sharded, model.config, shapes)
        parameter, start = owners.of(sharded)
        for band in bands:
            logical = (band.total, *shape[1:])
            if shapes.get(band.name) != logical:
                raise LayoutError(
                    f"{sharded.key} is {band.name} of shape {logical}, but the config has {shapes.get(band.name)}"
                )
            if band.name not in maps[parameter].names:
                maps[parameter].names.append(band.name)
            if box := held.intersect(Box.whole(shape).with_range(0, band.source, band.source + band.length)):
                skipped = (box.offset[0] - held.offset[0]) * (held.numel // held.size[0])
                moved = Box((box.offset[0] - band.source + band.target, *box.offset[1:]), box.size)
                maps[parameter].parts.append(_Part(band.name, logical, moved, start + skipped))
    _check_complete(list(maps.values()), shapes)
    return maps


class _Owners:
    """Finds a parameter by its memory. Megatron's DDP keeps many in one storage."""

    def __init__(self, model: nn.Module) -> None:
        for key, parameter in model.named_parameters():
            if type(parameter.data) is not torch.Tensor:
                raise LayoutError(f"{key} is a {type(parameter.data).__name__}; only plain parameters are mapped")
        self._parameters = sorted(model.parameters(), key=_position)
        self._positions = list(map(_position, self._parameters))

    def of(self, sharded: Any) -> tuple[torch.Tensor, int]:
        """The parameter of which a sharded tensor is a flat range, and where that starts."""
        storage, offset = _position(sharded.data)
        parameter = self._parameters[bisect_right(self._positions, (storage, offset)) - 1]
        start = offset - _position(parameter)[1]
        inside = _position(parameter)[0] == storage and 0 <= start <= parameter.numel() - sharded.data.numel()
        if not (inside and sharded.data.is_contiguous() and parameter.is_contiguous()):
            raise LayoutError(
                f"{sharded.key} is a rearranged copy of a parameter, so it cannot be read or filled in place; "
                "for experts, use Transformer Engine's grouped layers, or moe_grouped_gemm=False"
            )
        return parameter, start


def _position(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.untyped_storage()._cdata, int(tensor.storage_offset())


def _sharded_tensors(model: Any) -> Iterator[Any]:
    for entry in model.sharded_state_dict().values():
        # A factory cuts gate and up into two views. An entry with no tensor is Transformer Engine's own state.
        for sharded in entry.build() if hasattr(entry, "build") else [entry]:
            if hasattr(sharded, "prepend_axis_num"):
                yield sharded


def _place(sharded: Any, config: Any, shapes: Shapes) -> tuple[tuple[int, ...], Box, Sequence[_FusedRows]]:
    """The shape of Megatron's tensor over all ranks, this rank's box of it, and what its rows are."""
    shape, offset, size = tuple(sharded.global_shape), tuple(sharded.global_offset), tuple(sharded.data.shape)
    if name := _OUTSIDE_LAYERS.get(sharded.key):
        padded = name in (EMBEDDING, HEAD) and name in shapes
        return shape, Box(offset, size), [_all_rows(name, min(shape[0], shapes[name][0]) if padded else shape[0])]
    match = _LAYER_KEY.fullmatch(sharded.key)
    if not match:
        raise LayoutError(f"{sharded.key} has no known name in transformers")
    layer, key = match.groups()
    if layer is None:  # equal layers count as one tensor, with the layer as its first dimension
        layer, shape, offset = offset[0], shape[1:], offset[1:]
    held = Box(offset, (1, *size) if len(shape) > len(size) else size)  # one of the experts
    prefix, kind = f"model.layers.{layer}.", key.rpartition(".")[2]
    if start := next((start for start in _IN_A_LAYER if key.startswith(start)), None):
        return shape, held, [_all_rows(prefix + _IN_A_LAYER[start] + key.removeprefix(start), shape[0])]
    if key == _QKV + kind:
        return shape, held, _query_groups(f"{prefix}self_attn.{{}}_proj.{kind}", config)
    if key == _GATE_UP + kind:
        name, rows = f"{prefix}mlp.{{}}_proj.{kind}", shape[0] // 2
        return (
            shape,
            held,
            [_FusedRows(name.format("gate"), rows, 0, 0, rows), _FusedRows(name.format("up"), rows, rows, 0, rows)],
        )
    raise LayoutError(f"{sharded.key} has no known name in transformers")


def _all_rows(name: str, rows: int) -> _FusedRows:
    return _FusedRows(name, rows, 0, 0, rows)


def _query_groups(name: str, config: Any) -> list[_FusedRows]:
    """For each group in turn: the rows of its query heads, then of its key head, then of its value head."""
    groups, head = config.num_query_groups, config.kv_channels
    sizes = {"q": config.num_attention_heads // groups * head, "k": head, "v": head}
    bands, start = [], 0
    for group in range(groups):
        for letter, size in sizes.items():
            bands.append(_FusedRows(name.format(letter), groups * size, start, group * size, size))
            start += size
    return bands


def _check_complete(maps: list[ParameterMap], shapes: Shapes) -> None:
    """A load would pass over a tensor that only one of the two models has."""
    if unnamed := [each.key for each in maps if not each.names]:
        raise LayoutError(f"the model's sharded_state_dict() leaves out {listed(unnamed)}")
    names = {name for each in maps for name in each.names}
    layers = tuple({match[0] for name in names if (match := re.match(r"model\.layers\.\d+\.", name))})
    if lacking := [name for name in shapes if name.startswith(layers) and name not in names]:
        raise LayoutError(f"the config has tensors that the Megatron model lacks: {listed(lacking)}")
