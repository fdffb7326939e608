"""What the ways of updating a model have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.reload.meta import SKIP_LOAD_TENSORS

from shardwise.errors import LayoutError, listed
from shardwise.weights import device
from shardwise.weights.adapters.describe import describe
from shardwise.weights.adapters.shard import Shard, State
from shardwise.weights.layout import Holding
from shardwise.weights.sync.rounds import Round
from shardwise.weights.sync.scratch import fill_rounds, room_for

HAS_MODULE_HOOKS = hasattr(weight_utils, "finalize_model_weights")  # from vLLM 0.34 on


class UnsuitableError(Exception):
    """This way cannot update this model. The text completes "because"."""


class Weights(ABC):
    """A pull calls `begin` before its first write, and then `finish`, or `abandon` if it failed."""

    keeps_bits = True
    """Whether what is written in place stays as it came until the next pull, as a relay needs."""

    @abstractmethod
    def notices(self, budget: int) -> list[str]:
        """What the user should know about how this model is updated."""

    @abstractmethod
    def in_place(self) -> dict[str, list[Shard]]:
        """What is written straight into the model."""

    @abstractmethod
    def rounds(self, budget: int) -> tuple[list[Round], int]:
        """What lands in scratch memory first, and the part of the budget that it takes."""

    @abstractmethod
    def begin(self) -> None:
        """From here on the model is not whole."""

    @abstractmethod
    def finish(self) -> None:
        """Make again all that the model derives from its weights."""

    def abandon(self) -> None:  # noqa: B027
        """Leave the model so that the next pull can repair it."""


class LayerKey(NamedTuple):
    """One tensor of one layer."""

    layer: Any
    name: str

    @property
    def tensor(self) -> Tensor | None:
        return getattr(self.layer, self.name, None)


def tensors_of(model: Any) -> dict[LayerKey, Tensor]:
    """Its parameters and buffers. One that layers share is listed under the first."""
    found: dict[int, tuple[LayerKey, Tensor]] = {}
    for layer in model.modules():
        for name, tensor in (*layer._parameters.items(), *layer._buffers.items()):
            if tensor is not None and tensor.numel():
                found.setdefault(id(tensor), (LayerKey(layer, name), tensor))
    return dict(found.values())


def holds_experts(layer: Any) -> bool:
    return hasattr(layer, "w13_weight")


def check_coverage(model: Any, tensors: dict[LayerKey, Tensor], covered: dict[LayerKey, int]) -> None:
    """Refuse a model with a parameter that would keep dummy values. `covered` counts the elements that are written."""
    paths = {layer: path for path, layer in model.named_modules()}
    unfilled = []
    for key, count in covered.items():
        is_vocabulary = isinstance(key.layer, VocabParallelEmbedding)
        is_padded = count > 0 and (is_vocabulary or holds_experts(key.layer))
        # The last ranks' rows of a small vocabulary can all be padding.
        is_all_padding = is_vocabulary and not key.layer.shard_indices.num_org_elements
        is_derived = is_deferred_attention_layer(key.layer) or key.name in SKIP_LOAD_TENSORS
        is_short = key.name in key.layer._parameters and count < tensors[key].numel()
        if is_short and not (is_padded or is_all_padding or is_derived):
            unfilled.append(f"{paths[key.layer]}.{key.name}")
    if unfilled:
        raise LayoutError(f"the model's files do not fill vLLM's {listed(unfilled)}")


def refill_derived(model: Any, config: Any) -> None:
    """Run the hooks with which a first load ends."""
    if HAS_MODULE_HOOKS:
        weight_utils.finalize_model_weights(model)
        return
    for layer in filter(is_deferred_attention_layer, model.modules()):
        layer.process_weights_after_loading(config.dtype)
    run_own_hook(model)


def run_own_hook(model: Any) -> None:
    if hasattr(model, "process_weights_after_loading"):
        model.process_weights_after_loading()


def whole_forms(model: Any, config: Any, files: Holding) -> dict[str, Tensor]:
    """For each tensor of the files, one on meta in the dtype in which to ask for it.

    That is the model's dtype; but what the files keep in fp32 stays so if they keep others in less,
    or if vLLM has a tensor of such a name in fp32, as it has a router's bias.
    """
    mixed = any(piece.dtype in ("bfloat16", "float16") for piece in files)
    tensors = (*model.named_parameters(), *model.named_buffers())
    precise = {_ending(name) for name, tensor in tensors if tensor.dtype == torch.float32}
    forms = {}
    for piece in files:
        stored = device.dtype_named(piece.dtype)
        stays_precise = stored == torch.float32 and (mixed or _ending(piece.name) in precise)
        dtype = stored if stays_precise or not stored.is_floating_point else config.dtype
        forms[piece.name] = torch.empty(piece.shape, dtype=dtype, device="meta")
    return forms


def bucket_rounds(
    forms: dict[str, Tensor], budget: int, load: Callable[[dict[str, Tensor]], None]
) -> tuple[list[Round], int]:
    """Whole tensors, in a bucket of half the budget or of the largest tensor, and the part of the budget taken."""
    units = [{name: form} for name, form in forms.items()]
    room, rounds = room_for(units, budget // 2), []
    for group in fill_rounds(units, room, device.current()):
        bucket = {name: tensor for _, unit in group for name, tensor in unit.items()}
        rounds.append(round_of(bucket, partial(load, bucket)))
    return rounds, min(room, budget // 2)


def round_of(state: State, finish: Callable[[], None]) -> Round:
    described = describe(state)
    return Round(described.pieces, described.views, finish)


def nbytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _ending(name: str) -> tuple[str, ...]:
    """As much of a name as vLLM and the files usually share."""
    parts = name.split(".")
    return tuple(parts[-2:] if parts[-1] in ("weight", "bias") else parts[-1:])
