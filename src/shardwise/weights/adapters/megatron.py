"""A Megatron Core `GPTModel` under Hugging Face's names, from the offsets of its own `sharded_state_dict()`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from shardwise.errors import LayoutError
from shardwise.weights.adapters.module import unwrap
from shardwise.weights.adapters.shard import Shard
from shardwise.weights.layout import Box

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_OUTSIDE_LAYERS = {
    "embedding.word_embeddings.weight": _EMBEDDING,
    "output_layer.weight": _HEAD,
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

_Band = tuple[str, int, int, int, int]  # a logical tensor; its rows; and rows that it gets: from, to, how many


class MegatronModel(nn.Module):
    """A state for this rank's `GPTModel`, or its virtual pipeline stages, of the model that `config` describes.

    `config` is the transformers config. It gives the names, and the vocabulary without its padding.
    """

    def __init__(self, model: nn.Module | Sequence[nn.Module], config: Any) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.stages = nn.ModuleList([model] if isinstance(model, nn.Module) else model)
        with torch.device("meta"):
            self._counterpart = [AutoModelForCausalLM.from_config(config)]  # in a list, so not a submodule

    @property
    def counterpart(self) -> Any:
        """The same model in transformers, with no memory."""
        return self._counterpart[0]

    def logical_state(self) -> dict[str, list[Shard]]:
        state: dict[str, list[Shard]] = defaultdict(list)
        shapes = {name: tuple(tensor.shape) for name, tensor in self.counterpart.state_dict().items()}
        for stage in self.stages:
            model: Any = unwrap(stage)
            for sharded in _sharded_tensors(model):
                for name, shard in _shards(sharded, model.config, shapes):
                    if shapes.get(name) != tuple(shard.shape):
                        raise LayoutError(
                            f"{sharded.key} is {name} of shape {shard.shape}, but the config has {shapes.get(name)}"
                        )
                    state[name].append(shard)
            if model.share_embeddings_and_output_weights and _EMBEDDING in state:
                state[_HEAD] = state[_EMBEDDING]
        return state


def _sharded_tensors(model: Any) -> Iterator[Any]:
    for entry in model.sharded_state_dict().values():
        # A factory cuts gate and up into two views. An entry with no tensor is Transformer Engine's own state.
        for sharded in entry.build() if hasattr(entry, "build") else [entry]:
            if hasattr(sharded, "prepend_axis_num"):
                yield sharded


def _shards(sharded: Any, config: Any, shapes: dict[str, tuple[int, ...]]) -> Iterator[tuple[str, Shard]]:
    tensor, shape, offset = sharded.data.detach(), tuple(sharded.global_shape), tuple(sharded.global_offset)
    if name := _OUTSIDE_LAYERS.get(sharded.key):
        rows = min(shape[0], shapes[name][0]) if name in (_EMBEDDING, _HEAD) else shape[0]  # padding is in no box
        yield from _cut(Shard(tensor, shape, offset), [(name, rows, 0, 0, rows)])
        return
    match = _LAYER_KEY.fullmatch(sharded.key)
    if not match:
        raise LayoutError(f"{sharded.key} has no known name in transformers")
    layer, key = match.groups()
    if layer is None:  # equal layers count as one tensor, with the layer as its first dimension
        layer, shape, offset = offset[0], shape[1:], offset[1:]
    held = Shard(tensor.unsqueeze(0) if len(shape) > tensor.ndim else tensor, shape, offset)  # one of the experts
    prefix, kind = f"model.layers.{layer}.", key.rpartition(".")[2]
    if start := next((start for start in _IN_A_LAYER if key.startswith(start)), None):
        yield prefix + _IN_A_LAYER[start] + key.removeprefix(start), held
    elif key == _QKV + kind:
        yield from _cut(held, _query_groups(f"{prefix}self_attn.{{}}_proj.{kind}", config))
    elif key == _GATE_UP + kind:
        rows = shape[0] // 2
        halves = enumerate(("gate", "up"))
        yield from _cut(held, [(f"{prefix}mlp.{half}_proj.{kind}", rows, at * rows, 0, rows) for at, half in halves])
    else:
        raise LayoutError(f"{sharded.key} has no known name in transformers")


def _query_groups(name: str, config: Any) -> list[_Band]:
    """For each group in turn: the rows of its query heads, then of its key head, then of its value head."""
    groups, head = config.num_query_groups, config.kv_channels
    sizes = {"q": config.num_attention_heads // groups * head, "k": head, "v": head}
    bands, start = [], 0
    for group in range(groups):
        for letter, size in sizes.items():
            bands.append((name.format(letter), groups * size, start, group * size, size))
            start += size
    return bands


def _cut(fused: Shard, bands: Sequence[_Band]) -> Iterator[tuple[str, Shard]]:
    held = Box(tuple(fused.offset), tuple(fused.tensor.shape))
    for name, rows, source, target, count in bands:
        if part := held.intersect(Box.whole(fused.shape).with_range(0, source, source + count)):
            offset = (part.offset[0] - source + target, *part.offset[1:])
            yield name, Shard(fused.tensor[part.within(held).slices], (rows, *fused.shape[1:]), offset)
