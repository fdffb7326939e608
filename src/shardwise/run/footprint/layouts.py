"""The pieces that each trainer rank and each generator rank would hold."""

import contextlib
import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from msgspec.structs import replace

from shardwise.config.sections import Config
from shardwise.errors import InputError
from shardwise.rl.model.build import on_meta
from shardwise.rl.model.files import read_config
from shardwise.rl.model.lora import Adapters
from shardwise.rl.trainer.fsdp import splitting
from shardwise.weights import device
from shardwise.weights.adapters import experts
from shardwise.weights.adapters.module import stored_tensors
from shardwise.weights.layout import Box, Holding, Piece

# vLLM cannot be asked without a device, so these are its usual rules.
_BY_ROWS = {"q_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj", "gate_up_proj", "qkv_proj", "qkv", "fc1"}
_BY_KV_HEADS, _BY_COLUMNS, _BY_TOKENS = (
    {"k_proj", "v_proj"},
    {"o_proj", "down_proj", "proj", "fc2"},
    {"embed_tokens", "lm_head"},
)
_VOCABULARY_PADDING = 64


class Layouts:
    def __init__(self, folder: Path, config: Config, dtype: torch.dtype) -> None:
        self._config, self.dtype = config, dtype
        self.model = on_meta(folder, dtype, _known_config(folder))
        self.adapters = Adapters(self.model, config.lora, dtype) if config.lora.rank else None
        self.split_dims = splitting.choose(self.model, config.trainer.tp).dims(self.model)
        tensors = {
            id(each): (name, each) for name, each in reversed(stored_tensors(self.adapters or self.model).items())
        }
        self._tensors = [
            (
                Piece((name,), tuple(each.shape), Box.whole(each.shape), device.dtype_name(each.dtype)),
                isinstance(each, torch.nn.Parameter),
            )
            for name, each in reversed(tensors.values())
        ]

    @property
    def readers(self) -> int:
        """In one replica. vLLM takes its adapters through one."""
        return 1 if self.adapters else self._config.generator.tp

    def whole(self) -> Holding:
        return [part for piece, _ in self._tensors for part in _apart(piece)]

    def trainer(self) -> Iterator[Holding]:
        replicas, shards, tp = self._config.trainer.mesh_shape
        holding = cache(self._of_trainer) if replicas > 1 else self._of_trainer
        return (holding(rank // tp % shards, rank % tp) for rank in range(self._config.trainer.ranks))

    def generator(self, rank: int, whole: Holding) -> Holding:
        if self.readers == 1:
            return whole
        by_number = bool(self._config.generator.engine_args.get("enable_expert_parallel"))
        pieces = []
        for piece in whole:
            *_, parent, module, _ = ["", "", *piece.name.split(".")]
            if not (by_number and parent.isdecimal() and ".experts." in piece.name):
                box = self._of_vllm(piece.box, module, rank)
                pieces.append(piece if box is piece.box else replace(piece, box=box))
            elif int(parent) in self._experts_of(rank):
                pieces.append(piece)
        return pieces

    def trainer_box(self, name: str, shape: tuple[int, ...], shard: int, tp_rank: int) -> Box:
        _, shards, tp = self._config.trainer.mesh_shape
        box = Box.whole(shape)
        if name in self.split_dims:
            box = _chunk(box, self.split_dims[name], tp_rank, tp)
        return _chunk(box, 0, shard, shards)

    def _of_trainer(self, shard: int, tp_rank: int) -> Holding:
        direct, pieces = self._config.sync.mode == "direct", list[Piece]()
        for piece, is_parameter in self._tensors:
            if is_parameter:
                box = self.trainer_box(piece.name, piece.shape, shard, tp_rank)
                piece = replace(piece, box=box, dtype="float32" if direct else piece.dtype)
            pieces += _apart(piece) if piece.box.numel else ()
        return pieces

    def _of_vllm(self, box: Box, module: str, rank: int) -> Box:
        tp = self.readers
        if module in _BY_KV_HEADS:
            text = self.model.config.get_text_config()
            parts = min(tp, getattr(text, "num_key_value_heads", None) or tp)
            return _chunk(box, 0, rank * parts // tp, parts)
        if module in _BY_TOKENS:
            rows = -(-box.size[0] // _VOCABULARY_PADDING) * _VOCABULARY_PADDING // tp
            return box.with_range(0, min(rank * rows, box.size[0]), min((rank + 1) * rows, box.size[0]))
        if module in _BY_ROWS or (module in _BY_COLUMNS and len(box.size) == 2):
            return _chunk(box, int(module in _BY_COLUMNS), rank, tp)
        return box

    @cache  # noqa: B019 (there is one instance in a process)
    def _experts_of(self, rank: int) -> range:
        count = next(piece.shape[0] for piece, _ in self._tensors if experts.is_stacked(piece.name, piece.shape))
        each, spare = divmod(count, self.readers)
        return range(start := rank * each + min(rank, spare), start + each + (rank < spare))


def _apart(piece: Piece) -> list[Piece]:
    return [part.piece for part in experts.unstack(piece)] if experts.is_stacked(piece.name, piece.shape) else [piece]


@cache
def _chunk(box: Box, dim: int, position: int, count: int) -> Box:
    """As `torch.chunk` cuts."""
    size = -(-box.size[dim] // count)
    start, stop = (box.offset[dim] + min(at * size, box.size[dim]) for at in (position, position + 1))
    return box.with_range(dim, start, stop)


def _known_config(folder: Path) -> Any:
    """Some models come with code of their own for an architecture that transformers has under another name."""
    try:
        return read_config(folder)
    except InputError:
        with contextlib.suppress(ValueError, LookupError, AttributeError, TypeError):
            values = json.loads((folder / "config.json").read_bytes())
            kind = getattr(transformers, values["architectures"][0]).config_class
            return kind.from_dict(
                {key: value for key, value in values.items() if key not in ("model_type", "auto_map")}
            )
        raise
