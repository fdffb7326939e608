"""LoRA adapters, through peft."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from shardwise.base import extras
from shardwise.errors import InputError
from shardwise.rl.model.build import blocks
from shardwise.rl.model.settings import LoraSettings
from shardwise.weights.adapters.describe import describe
from shardwise.weights.adapters.huggingface import FileNames, unadapted
from shardwise.weights.checkpoint.adapter import AdapterFacts
from shardwise.weights.checkpoint.load import load

_ADAPTER = "default"


class Adapters(nn.Module):
    """Adds adapters to a model on the meta device, and holds them alone, under the names that peft's files use.

    It is what is synced and saved: the base weights never change, and come from the model's files.
    """

    def __init__(self, model: Any, settings: LoraSettings, dtype: torch.dtype) -> None:
        super().__init__()
        peft = extras.load("peft", "lora", "lora.rank")
        assert settings.rank
        paths, names = _targets(model, settings.targets), FileNames(model)
        transposed = not isinstance(model.get_submodule(paths[0]), nn.Linear)
        self.facts = AdapterFacts(
            settings.rank, settings.alpha, {path: names.of(f"{path}.weight") for path in paths}, transposed
        )
        config = peft.LoraConfig(
            r=settings.rank, lora_alpha=settings.alpha, target_modules=paths, fan_in_fan_out=transposed
        )
        try:
            with torch.device("meta"):
                peft.inject_adapter_in_model(config, model, _ADAPTER)
        except ValueError as error:
            raise InputError(f"lora.targets: peft refuses to adapt these layers: {error}") from None
        model.eval()
        self._layers = [model.get_submodule(path) for path in paths]
        for path, layer in zip(paths, self._layers, strict=True):
            parent: nn.Module = self
            for name in path.split("."):
                if name not in parent._modules:
                    parent.add_module(name, nn.Module())
                parent = parent.get_submodule(name)
            layer.cast_input_dtype_enabled = False  # FSDP2 computes in another dtype than the one it stores
            parent.add_module("lora_A", layer.lora_A[_ADAPTER].to(dtype))
            parent.add_module("lora_B", layer.lora_B[_ADAPTER].to(dtype))

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        """As peft does, but the same on any layout."""
        described = describe(self)
        for piece, view in zip(described.pieces, described.views, strict=True):
            whole, bound = torch.zeros(piece.shape), piece.shape[1] ** -0.5
            if piece.name.endswith("lora_A.weight"):
                stream = torch.Generator().manual_seed(xxhash.xxh3_64_intdigest(f"{seed} {piece.name}".encode()))
                whole.uniform_(-bound, bound, generator=stream)
            view.copy_(whole[piece.box.slices])

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """The model is then its base. peft's own switch would also freeze the adapters."""
        for layer in self._layers:
            layer.set_scale(_ADAPTER, 0)
        try:
            yield
        finally:
            for layer in self._layers:
                layer.set_scale(_ADAPTER, 1)

    def write(self, folder: Path) -> None:
        """In peft's format. The adapters must be whole, and on the host."""
        from safetensors.torch import save_file

        save_file(
            {self.facts.PREFIX + name: each for name, each in self.state_dict().items()}, folder / self.facts.WEIGHTS
        )
        (folder / self.facts.CONFIG).write_text(json.dumps(self.facts.peft_config()))


def load_base(model: Any, folder: str, budget: int) -> None:
    load(
        model,
        folder,
        budget=budget,
        rename=lambda name: None if ".lora_" in name else unadapted(name),
    )


def _targets(model: Any, names: list[str]) -> list[str]:
    inside = {module for block in blocks(model) for module in block.modules()}
    linear = [
        path
        for path, module in model.named_modules()
        if module in inside and (type(module) is nn.Linear or type(module).__name__ == "Conv1D")
    ]
    for name in names:
        if not any(path.endswith(f".{name}") for path in linear):
            known = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in linear))
            raise InputError(f"lora.targets: the model's blocks have no linear layer {name!r}, only {known}")
    return [path for path in linear if not names or path.endswith(tuple(f".{name}" for name in names))]
