"""A checkpoint of LoRA adapters: what it says about them, the files that peft expects, and merging them."""

from pathlib import Path
from typing import Any, ClassVar

import msgspec
import torch
from msgspec.structs import replace

from shardwise.adapters import optimizer
from shardwise.adapters.describe import Description, describe
from shardwise.checkpoint import contents, manifest, values
from shardwise.checkpoint.reading import lanes_for, read_copies
from shardwise.checkpoint.stored import StoredFile
from shardwise.errors import InputError, listed
from shardwise.layout import Box, Directory, Piece, plan
from shardwise.layout.dtypes import DTYPES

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

    def outputs(self, files: list[StoredFile], dtype: str) -> list[Piece]:
        """The whole tensors. The last name of each is the one to write."""
        shapes = {each.name: each.shape for file in files for each in file.pieces if ".lora_" in each.name}
        ours = {name: shape for name, shape in shapes.items() if not name.startswith(optimizer.PREFIX)}
        return [Piece((name, self.PREFIX + name), shape, Box.whole(shape), dtype) for name, shape in ours.items()]


def facts_of(checkpoint: Path) -> AdapterFacts | None:
    stored = values.decode(manifest.read(checkpoint).values)[contents.EXTRA].get(EXTRA_KEY)
    return msgspec.convert(stored, AdapterFacts) if isinstance(stored, dict) and "weights" in stored else None


class Merger:
    """Adds each adapter's product to the boxes of its base weight, as they pass."""

    def __init__(self, facts: AdapterFacts, files: list[StoredFile], budget: int) -> None:
        self._facts, self._files, self._budget = facts, files, budget
        self._directory = Directory.of(file.pieces for file in files)
        self._shapes = {piece.name: piece.shape for file in files for piece in file.pieces}
        self._modules: dict[str, str] = {}  # by the name of the weight

    def outputs(self, base: list[StoredFile], dtype: str) -> list[Piece]:
        pieces = [piece for file in base for piece in file.pieces]
        names = {piece.name for piece in pieces}
        for module, name in self._facts.weights.items():  # some files leave out the base model's prefix
            self._modules[name if name in names else name.partition(".")[2]] = module
        if absent := sorted(self._modules.keys() - names):
            raise InputError(f"{base[0].path.parent} is not the adapters' base: it has no {listed(absent, 2)}")
        # A vector in fp32, such as a router's bias, stays exact.
        cast = [DTYPES[each.dtype].floating and (len(each.shape) > 1 or each.dtype != "float32") for each in pieces]
        return [replace(each, dtype=dtype) if casts else each for each, casts in zip(pieces, cast, strict=True)]

    def __call__(self, target: Description) -> None:
        for piece, view in zip(target.pieces, target.views, strict=True):
            if module := self._modules.get(piece.name):
                left, right = self._factors(module)
                if (len(left), right.shape[1]) != piece.shape:
                    raise InputError(f"{piece.name} has shape {piece.shape}, which is not that of its adapter")
                for box in piece.box.split(max(1, self._budget // 8)):
                    rows, columns = box.slices
                    part = view[box.within(piece.box).slices]
                    part.copy_(torch.addmm(part.float(), left[rows], right[:, columns], alpha=self._scale))

    @property
    def _scale(self) -> float:
        return self._facts.alpha / self._facts.rank

    def _factors(self, module: str) -> tuple[torch.Tensor, torch.Tensor]:
        state = {name: torch.empty(self._shapes[name]) for name in (f"{module}.lora_{kind}.weight" for kind in "BA")}
        target = describe(state)
        with lanes_for(max(self._budget, 8)) as lanes:
            read_copies(self._files, plan(self._directory, target.pieces), target, lanes)
        up, down = state.values()
        return (down.T, up.T) if self._facts.transposed else (up, down)
