"""A checkpoint of LoRA adapters: what it says about them, the files that peft expects, and merging them."""

from typing import Any, ClassVar

import msgspec
import torch

from shardwise.errors import InputError, listed
from shardwise.weights.adapters.describe import Description
from shardwise.weights.checkpoint.form import Form
from shardwise.weights.checkpoint.reading import FileSource
from shardwise.weights.layout import Box, Piece

EXTRA_KEY = "lora"


class AdapterFacts(msgspec.Struct, frozen=True):
    PREFIX: ClassVar[str] = "base_model.model."
    WEIGHTS: ClassVar[str] = "adapter_model.safetensors"
    CONFIG: ClassVar[str] = "adapter_config.json"

    rank: int
    alpha: float
    weights: dict[str, str]  # for each adapted module, the name of its weight in the model's files
    transposed: bool  # as GPT-2's are
    base: str = ""  # the model's hub name or folder

    def peft_config(self) -> dict[str, Any]:
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.base,
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha.is_integer() else self.alpha,
            "target_modules": list(self.weights),
            "fan_in_fan_out": self.transposed,
            "bias": "none",
        }


def facts_in(extra: dict[str, Any]) -> AdapterFacts | None:
    """From a checkpoint's `extra`."""
    stored = extra.get(EXTRA_KEY)
    return msgspec.convert(stored, AdapterFacts) if isinstance(stored, dict) and "weights" in stored else None


class Merger:
    """Adds each adapter's product to the boxes of its base weight, as they pass."""

    def __init__(self, facts: AdapterFacts, factors: list[Piece], source: FileSource, base: Form, budget: int) -> None:
        self._facts, self._source, self._budget = facts, source, budget
        self._shapes = {piece.name: piece.shape for piece in factors}
        self._modules = {  # by either name of the weight
            name: module for module, in_files in facts.weights.items() for name in (f"{module}.weight", in_files)
        }
        found = {self._module_of(part.piece) for tensor in base.tensors for part in tensor.parts}
        if absent := sorted(facts.weights.keys() - found):
            raise InputError(f"this model is not the adapters' base: it has no {listed(absent, 2)}")

    def add_to(self, target: Description) -> None:
        scale = self._facts.alpha / self._facts.rank
        for piece, view in zip(target.pieces, target.views, strict=True):
            if module := self._module_of(piece):
                left, right = self._factors(module)
                if (len(left), right.shape[1]) != piece.shape:
                    raise InputError(f"{piece.name} has shape {piece.shape}, which is not that of its adapter")
                for box in piece.box.split(max(1, self._budget // 12)):
                    rows, columns = box.slices
                    part = view[box.within(piece.box).slices]
                    part.copy_(torch.addmm(part.float(), left[rows], right[:, columns], alpha=scale))

    def _module_of(self, piece: Piece) -> str | None:
        return next((self._modules[name] for name in piece.names if name in self._modules), None)

    def _factors(self, module: str) -> tuple[torch.Tensor, torch.Tensor]:
        names = (f"{module}.lora_B.weight", f"{module}.lora_A.weight")
        up, down = (self._source.read(name, self._shapes[name], Box.whole(self._shapes[name])) for name in names)
        return (down.T, up.T) if self._facts.transposed else (up, down)
