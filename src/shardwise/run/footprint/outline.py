"""The models that a run would hold, as lists of tensors. None of it depends on the layout."""

import contextlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from shardwise.config.sections import Config
from shardwise.errors import InputError
from shardwise.rl.model import files, value_head
from shardwise.rl.model.build import blocks, on_meta
from shardwise.rl.model.classifier import classifier_on_meta
from shardwise.rl.model.lora import Adapters
from shardwise.rl.trainer.roles import CRITIC, REWARD
from shardwise.run import companions
from shardwise.weights import device
from shardwise.weights.adapters import experts
from shardwise.weights.adapters.huggingface import unadapted
from shardwise.weights.adapters.module import stored_tensors
from shardwise.weights.checkpoint import quantised
from shardwise.weights.layout import Box, Piece


class ModelTensor(NamedTuple):
    """A parameter or a stored buffer."""

    key: str  # in the model that the trainer holds
    whole: Piece  # under its logical name, with experts still stacked
    layer: int | None  # None outside the language model's blocks
    is_parameter: bool
    is_trained: bool
    is_synced: bool

    @property
    def is_stacked(self) -> bool:
        return experts.is_stacked(self.whole.name, self.whole.shape)


class Outline:
    def __init__(self, model: Any, adapters: Adapters | None = None) -> None:
        """`model` is on the meta device, in the dtype that it computes in."""
        self.model, self.adapters, self.text = model, adapters, model.config.get_text_config()
        layers = blocks(model)
        self.layers = len(layers)
        layer_of = {id(each): at for at, layer in enumerate(layers) for each in stored_tensors(layer).values()}
        synced = {id(each): name for name, each in reversed(stored_tensors(adapters or model).items())}
        entries: dict[int, ModelTensor] = {}
        for key, tensor in stored_tensors(model).items():
            name, shape = synced.get(id(tensor), unadapted(key)), tuple(tensor.shape)
            whole = Piece((name,), shape, Box.whole(shape), device.dtype_name(tensor.dtype))
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            entry = ModelTensor(
                key, whole, layer_of.get(id(tensor)), is_parameter, tensor.requires_grad, id(tensor) in synced
            )
            entries.setdefault(id(tensor), entry)  # a tied weight counts once
        self.entries = list(entries.values())

    @property
    def parameters(self) -> list[ModelTensor]:
        return [entry for entry in self.entries if entry.is_parameter]


def outline_policy(folder: Path, config: Config, dtype: torch.dtype) -> Outline:
    model = on_meta(folder, dtype, _known_config(folder))
    return Outline(model, Adapters(model, config.lora, dtype) if config.lora.rank else None)


def outline_others(folder: Path, config: Config, dtype: torch.dtype) -> list[tuple[str, Outline]]:
    """The critic, the teacher and the reward models, each with its role. `folder` is the policy's."""
    folders = {CRITIC: folder} if config.has_critic else {}
    others = []
    for role, own in (folders | companions.locate(config, weights=False)).items():
        model = on_meta(own, dtype, _known_config(own)).requires_grad_(role == CRITIC)
        if role == CRITIC:
            value_head.attach(model)
        others.append((role, Outline(model)))
    for own in companions.reward_folders(config, weights=False):
        others.append((REWARD, Outline(classifier_on_meta(own, dtype))))
    return others


def _known_config(folder: Path) -> Any:
    """Some models come with code of their own for an architecture that transformers has under another name."""
    try:
        return files.read_config(folder)
    except InputError:
        quantised.refuse_other_methods(folder)
        with contextlib.suppress(ValueError, LookupError, AttributeError, TypeError):
            values = json.loads((folder / "config.json").read_bytes())
            kind = getattr(transformers, values["architectures"][0]).config_class
            return kind.from_dict(
                {key: value for key, value in values.items() if key not in ("model_type", "auto_map")}
            )
        raise
