"""LoRA adapters: on linear layers through peft, and on stacked experts."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from shardwise.base import extras
from shardwise.errors import InputError
from shardwise.rl.model.expert_adapters import AdaptedExperts
from shardwise.rl.model.lora_targets import find_targets
from shardwise.rl.model.settings import LoraSettings
from shardwise.weights import device
from shardwise.weights.adapters.describe import describe
from shardwise.weights.adapters.huggingface import FileNames, unadapted
from shardwise.weights.checkpoint.adapter import AdapterFacts, ExpertFacts
from shardwise.weights.checkpoint.form import FileTensor
from shardwise.weights.checkpoint.load import load
from shardwise.weights.layout import Box

_ADAPTER = "default"


class Adapters(nn.Module):
    """Adds adapters to a model on the meta device, and holds them alone. Those of linear layers have peft's names.

    It is what is synced and saved: the base weights never change, and come from the model's files.
    """

    def __init__(self, model: Any, settings: LoraSettings, dtype: torch.dtype) -> None:
        super().__init__()
        peft = extras.load("peft", "lora", "lora.rank")
        assert settings.rank
        targets, names = find_targets(model, settings.targets), FileNames(model)
        self.facts = AdapterFacts(
            settings.rank,
            settings.alpha,
            {path: names.of(f"{path}.weight") for path in targets.linear},
            transposed=any(not isinstance(model.get_submodule(path), nn.Linear) for path in targets.linear[:1]),
            experts={
                path: ExpertFacts(
                    matrices,
                    model.get_submodule(path).is_transposed,
                    names.of(f"{path}.{matrices[0]}").rpartition(".")[0],
                )
                for path, matrices in targets.experts.items()
            },
        )
        model.requires_grad_(False)
        if targets.linear:
            _inject(peft, model, self.facts)
        self._layers = [model.get_submodule(path) for path in targets.linear]
        for path, layer in zip(targets.linear, self._layers, strict=True):
            layer.cast_input_dtype_enabled = False  # FSDP2 computes in another dtype than the one it stores
            self._hold(path, layer.lora_A[_ADAPTER].to(dtype), layer.lora_B[_ADAPTER].to(dtype))
        self._experts = []
        for path, matrices in targets.experts.items():
            module = model.get_submodule(path)
            self._experts.append(AdaptedExperts(module, matrices, settings.rank, self.facts.scale, dtype))
            self._hold(path, module.lora_A, module.lora_B)
        model.eval()

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        """As peft does, but the same on any layout."""
        described = describe(self)
        for piece, view in zip(described.pieces, described.views, strict=True):
            if ".lora_B." in piece.name:
                view.zero_()
            elif len(piece.shape) == 2:
                view.copy_(_random_factor(f"{seed} {piece.name}", piece.shape)[piece.box.slices])
            else:
                for expert, own in enumerate(view, piece.box.offset[0]):
                    own.copy_(_random_factor(f"{seed} {piece.name} {expert}", piece.shape[1:])[piece.box.slices[1:]])

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """The model is then its base. peft's own switch would also freeze the adapters."""
        self._switch(on=False)
        try:
            yield
        finally:
            self._switch(on=True)

    def write(self, folder: Path) -> None:
        """In peft's format, with experts under the paths that the model's files give them, as vLLM needs.

        The adapters must be whole, and on the host.
        """
        from safetensors.torch import save_file

        tensors = {}
        for tensor, factor in self._in_peft_form(paths_of_files=True):
            tensors[tensor.name] = values = torch.empty(tensor.shape, dtype=factor.dtype, device=device.HOST)
            for in_file, own in _paired(tensor, values, factor):
                in_file.copy_(own)
        save_file(tensors, folder / self.facts.WEIGHTS)
        (folder / self.facts.CONFIG).write_text(json.dumps(self.facts.peft_config()))

    def read(self, folder: Path) -> None:
        """From a folder that an export wrote. The adapters must be whole."""
        from safetensors.torch import load_file

        stored = load_file(folder / self.facts.WEIGHTS)
        for tensor, factor in self._in_peft_form(paths_of_files=False):
            if tensor.name not in stored or stored[tensor.name].shape != tensor.shape:
                raise InputError(f"{folder / self.facts.WEIGHTS} has no {tensor.name} of shape {tensor.shape}")
            for in_file, own in _paired(tensor, stored[tensor.name], factor):
                own.copy_(in_file)

    def _in_peft_form(self, *, paths_of_files: bool) -> Iterator[tuple[FileTensor, Tensor]]:
        described = describe(self)
        for piece, view in zip(described.pieces, described.views, strict=True):
            yield self.facts.in_peft_file(piece, paths_of_files=paths_of_files), view

    def _hold(self, path: str, down: nn.Module, up: nn.Module) -> None:
        parent: nn.Module = self
        for name in path.split("."):
            if name not in parent._modules:
                parent.add_module(name, nn.Module())
            parent = parent.get_submodule(name)
        parent.add_module("lora_A", down)
        parent.add_module("lora_B", up)

    def _switch(self, *, on: bool) -> None:
        for layer in self._layers:
            layer.set_scale(_ADAPTER, int(on))
        for experts in self._experts:
            experts.is_on = on


def load_base(model: Any, folder: str, budget: int) -> None:
    load(
        model,
        folder,
        budget=budget,
        rename=lambda name: None if ".lora_" in name else unadapted(name),
    )


def parts_to_split(path: str, layer: nn.Module, *, by_outputs: bool) -> list[str]:
    """The plain linear layers that tensor parallelism splits in place of this one, which may have an adapter.

    Of the two factors it is the one that has the split dimension. The other is small, and whole on every rank.
    """
    if not hasattr(layer, "base_layer"):
        return [path]
    return [f"{path}.base_layer", f"{path}.{'lora_B' if by_outputs else 'lora_A'}.{_ADAPTER}"]


def _inject(peft: Any, model: Any, facts: AdapterFacts) -> None:
    config = peft.LoraConfig(
        r=facts.rank, lora_alpha=facts.alpha, target_modules=list(facts.weights), fan_in_fan_out=facts.transposed
    )
    try:
        with torch.device("meta"):
            peft.inject_adapter_in_model(config, model, _ADAPTER)
    except ValueError as error:
        raise InputError(f"lora.targets: peft refuses to adapt these layers: {error}") from None


def _random_factor(key: str, shape: tuple[int, ...]) -> Tensor:
    stream, bound = torch.Generator().manual_seed(xxhash.xxh3_64_intdigest(key.encode())), shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=stream)


def _paired(tensor: FileTensor, values: Tensor, factor: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of the same elements: in the `values` of the file's tensor, and in the factor."""
    parts = tensor.parts_in(Box.whole(tensor.shape), values)
    return ((view, factor[piece.box.slices]) for piece, view in zip(parts.pieces, parts.views, strict=True))
