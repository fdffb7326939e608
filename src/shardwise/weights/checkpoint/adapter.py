"""A checkpoint of LoRA adapters: what it says about them, the files that peft expects, and merging them."""

from typing import Any, ClassVar, NamedTuple

import msgspec
import torch
from msgspec.structs import replace

from shardwise.errors import InputError, listed
from shardwise.weights.adapters import experts
from shardwise.weights.adapters.describe import Description
from shardwise.weights.checkpoint.form import FileTensor, Form, Part, whole_tensor
from shardwise.weights.checkpoint.reading import FileSource
from shardwise.weights.layout import Box, Piece

EXTRA_KEY = "lora"


class ExpertFacts(msgspec.Struct, frozen=True):
    """The factors are PATH.lora_A.MATRIX [experts, rank, inputs] and PATH.lora_B.MATRIX [experts, outputs, rank]."""

    matrices: list[str]  # that are adapted, in the module's order
    transposed: bool  # as gpt-oss's are
    path_in_files: str


class AdapterFacts(msgspec.Struct, frozen=True):
    PREFIX: ClassVar[str] = "base_model.model."
    WEIGHTS: ClassVar[str] = "adapter_model.safetensors"
    CONFIG: ClassVar[str] = "adapter_config.json"

    rank: int
    alpha: float
    weights: dict[str, str]  # for each adapted linear layer, the name of its weight in the model's files
    transposed: bool  # as GPT-2's are
    base: str = ""  # the model's hub name or folder
    experts: dict[str, ExpertFacts] = {}  # by the path of their module

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def peft_config(self) -> dict[str, Any]:
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.base,
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha.is_integer() else self.alpha,
            "target_modules": list(self.weights),
            "fan_in_fan_out": self.transposed,
            "bias": "none",
        }
        if self.experts:
            stacked = [f"{path}.{matrix}" for path, facts in self.experts.items() for matrix in facts.matrices]
            config["target_parameters"] = stacked
        return config

    def in_peft_file(self, factor: Piece, *, paths_of_files: bool = False) -> FileTensor:
        """How peft stores the factor that this is a box of.

        It wraps a module of experts once for each matrix, the first innermost. Their factors are matrices too:
        A has its rows expert by expert, and B its columns rank by rank.
        """
        path, side, matrix = factor.name.rsplit(".", 2)
        if path not in self.experts:
            return whole_tensor(self.PREFIX + factor.name, factor)
        facts, whole = self.experts[path], Box.whole(factor.shape)
        wrappers = ".base_layer" * (len(facts.matrices) - 1 - facts.matrices.index(matrix))
        name = f"{self.PREFIX}{facts.path_in_files if paths_of_files else path}{wrappers}.{side}.weight"
        count, rows, columns = factor.shape
        if side == "lora_A":
            shape, sliced, strides = (count * rows, columns), 0, (rows * columns, columns, 1)
        else:
            shape, sliced, strides = (rows, columns * count), 2, (1, columns * count, count)
        parts = tuple(
            Part(replace(factor, box=whole.with_range(sliced, at, at + 1)), at * strides[sliced], strides)
            for at in range(factor.shape[sliced])
        )
        return FileTensor(name, shape, factor.dtype, parts)


def facts_in(extra: dict[str, Any]) -> AdapterFacts | None:
    """From a checkpoint's `extra`."""
    stored = extra.get(EXTRA_KEY)
    return msgspec.convert(stored, AdapterFacts) if isinstance(stored, dict) and "weights" in stored else None


class _Product(NamedTuple):
    """What is added to one matrix of the base."""

    up: str  # the names of the factors
    down: str
    transposed: bool
    expert: int | None = None
    rows: slice = slice(None)  # of the product: an expert's gate and up matrices are its two halves


class Merger:
    """Adds each adapter's product to the boxes of its base weight, as they pass."""

    def __init__(self, facts: AdapterFacts, factors: list[Piece], source: FileSource, base: Form, budget: int) -> None:
        self._scale, self._source, self._budget = facts.scale, source, budget
        self._shapes = {piece.name: piece.shape for piece in factors}
        self._products: dict[str, _Product] = {}  # by every name of the weight
        adapted = []
        for module, in_files in facts.weights.items():
            product = _Product(f"{module}.lora_B.weight", f"{module}.lora_A.weight", facts.transposed)
            self._products |= dict.fromkeys((f"{module}.weight", in_files), product)
            adapted.append((module, [f"{module}.weight", in_files]))
        for path, each in facts.experts.items():
            for matrix in each.matrices:
                products = self._of_experts(path, matrix, each.transposed)
                self._products |= products
                adapted += [(name, [name]) for name in products]
        found = {name for tensor in base.tensors for part in tensor.parts for name in part.piece.names}
        if absent := sorted(label for label, names in adapted if found.isdisjoint(names)):
            raise InputError(f"this model is not the adapters' base: it has no {listed(absent, 2)}")

    def add_to(self, target: Description) -> None:
        for piece, view in zip(target.pieces, target.views, strict=True):
            if product := next((self._products[name] for name in piece.names if name in self._products), None):
                left, right = self._factors(product)
                if (len(left), right.shape[1]) != piece.shape:
                    raise InputError(f"{piece.name} has shape {piece.shape}, which is not that of its adapter")
                for box in piece.box.split(max(1, self._budget // 12)):
                    rows, columns = box.slices
                    part = view[box.within(piece.box).slices]
                    part.copy_(torch.addmm(part.float(), left[rows], right[:, columns], alpha=self._scale))

    def _of_experts(self, path: str, matrix: str, transposed: bool) -> dict[str, _Product]:
        up, down = f"{path}.lora_B.{matrix}", f"{path}.lora_A.{matrix}"
        (count, outputs, _), inputs = self._shapes[up], self._shapes[down][2]
        shape = (count, inputs, outputs) if transposed else (count, outputs, inputs)
        parts = experts.unstack(Piece((f"{path}.{matrix}",), shape, Box.whole(shape), "float32"))
        return {part.piece.name: _Product(up, down, transposed, part.expert, part.place.slices[1]) for part in parts}

    def _factors(self, product: _Product) -> tuple[torch.Tensor, torch.Tensor]:
        up, down = (self._read(name, product.expert) for name in (product.up, product.down))
        left, right = (down.T, up.T) if product.transposed else (up, down)
        return left[product.rows], right

    def _read(self, name: str, expert: int | None) -> torch.Tensor:
        shape = self._shapes[name]
        if expert is None:
            return self._source.read(name, shape, Box.whole(shape))
        return self._source.read(name, shape, Box.whole(shape).with_range(0, expert, expert + 1))[0]
