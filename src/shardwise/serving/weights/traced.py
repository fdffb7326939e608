"""The worker's own boxes, written where its loading code was seen to put them.

A layer that vLLM uses as it was loaded is written in place. One that it repacks or quantises
lands in scratch memory, and vLLM converts it again.
"""

from collections import defaultdict
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import layerwise

from shardwise.base.sizes import format_bytes
from shardwise.serving.weights import base, cpu
from shardwise.serving.weights.base import LayerKey
from shardwise.weights import device
from shardwise.weights.adapters.shard import Shard
from shardwise.weights.adapters.tracing import UntraceableError, trace
from shardwise.weights.layout import Holding
from shardwise.weights.sync.rounds import Round
from shardwise.weights.sync.scratch import fill_rounds, room_for

_SAMPLED = 257
_CACHE_FRIENDLY_BYTES = 16 << 20


class Traced(base.Weights):
    """Made in three steps of vLLM's first load: before it, once there are values, and after their processing."""

    def __init__(self, model: Any, config: Any, files: Holding) -> None:
        self._model, self._config = model, config
        tensors = base.tensors_of(model)
        # A layer that is quantised as it loads has no memory yet, and loaders that only collect their arguments.
        self._quantised = {key.layer for key, tensor in tensors.items() if tensor.is_meta}
        for key, tensor in tensors.items():
            if key.layer in self._quantised:
                tensor.weight_loader = layerwise._get_original_loader(tensor)  # type: ignore[attr-defined]
        try:
            found = trace(model.load_weights, files, tensors)
        except UntraceableError as error:
            raise base.UnsuitableError(str(error)) from None
        self._covered = {key: sum(prod(landing.size) for landing in landings) for key, landings in found.items()}
        base.check_coverage(model, tensors, self._covered)
        self._landings = {key: landings for key, landings in found.items() if landings}
        self._forms = {key: torch.empty_like(tensors[key].data, device="meta") for key in self._landings}
        self._looks: dict[LayerKey, object] = {}
        self._converted: dict[Any, dict[str, Tensor]] = {}  # for each such layer, its tensors' first form, on meta
        self._padded: list[LayerKey] = []  # of those that are written in place

    def note_loaded(self) -> None:
        self._looks = {key: _looks(key.tensor) for key in self._landings if key.layer not in self._quantised}

    def note_processed(self) -> None:
        changed = {key.layer for key, looks in self._looks.items() if _looks(key.tensor) != looks}
        came_quantised = self._config.quantization and not self._quantised
        if any(came_quantised or not hasattr(layer, "quant_method") for layer in changed):
            raise base.UnsuitableError("its weights are converted after they are loaded")
        for key, form in self._forms.items():
            if key.layer in changed or key.layer in self._quantised:
                self._converted.setdefault(key.layer, {})[key.name] = form
            elif base.holds_experts(key.layer) and self._is_padded(key):
                self._padded.append(key)

    def notices(self, budget: int) -> list[str]:
        largest = max((base.nbytes(forms.values()) for forms in self._converted.values()), default=0)
        if largest > budget // 2:
            verb = "quantises" if self._quantised else "repacks"
            return [f"vLLM {verb} whole layers, which takes {format_bytes(largest)} beside the budget"]
        return []

    def in_place(self) -> dict[str, list[Shard]]:
        return self._state({key: key.tensor for key in self._landings if key.layer not in self._converted})

    def rounds(self, budget: int) -> tuple[list[Round], int]:
        layers, units = list(self._converted), list(self._converted.values())
        room, rounds = room_for(units, min(budget // 2, _CACHE_FRIENDLY_BYTES)), []
        for group in fill_rounds(units, room, device.current()):
            landed = {layers[at]: unit for at, unit in group}
            tensors = {LayerKey(layer, name): tensor for layer, unit in landed.items() for name, tensor in unit.items()}
            each = base.round_of(self._state(tensors), partial(self._convert, landed))
            if padded := [tensor for key, tensor in tensors.items() if self._is_padded(key)]:
                each = each._replace(begin=partial(torch._foreach_zero_, padded))
            rounds.append(each)
        return rounds, min(room, budget // 2)

    def begin(self) -> None:
        """The experts' padding takes part in their products, and a deep sleep leaves anything there."""
        for key in self._padded:
            getattr(key.layer, key.name).data.zero_()

    def finish(self) -> None:
        cpu.renew_packed_copies(layer for layer in self._model.modules() if layer not in self._converted)
        base.refill_derived(self._model, self._config)

    def _convert(self, landed: dict[Any, dict[str, Tensor]]) -> None:
        """vLLM copies the results into the tensors that each layer had, as captured graphs hold their addresses."""
        for layer, tensors in landed.items():
            reload.initialize_layerwise_reload(layer)
            try:
                for name, tensor in tensors.items():
                    setattr(layer, name, _dressed_as(getattr(layer, name), _safe_to_hand_over(name, tensor)))
                layerwise._layerwise_process(layer, layerwise.get_layerwise_info(layer))
            finally:
                reload.finalize_layerwise_processing(layer, self._config)

    def _is_padded(self, key: LayerKey) -> bool:
        return self._covered[key] < self._forms[key].numel()

    def _state(self, tensors: dict[LayerKey, Any]) -> dict[str, list[Shard]]:
        state = defaultdict(list)
        for key, tensor in tensors.items():
            for landing in self._landings[key]:
                state[landing.name].append(landing.shard_of(tensor))
        return dict(state)


def _looks(tensor: Tensor | None) -> object:
    """Enough to tell whether it was replaced, or shuffled where it lies."""
    if tensor is None or not tensor.is_contiguous():
        return tensor is not None and (tensor.data_ptr(), tensor.stride(), id(tensor))
    values = tensor.data.view(-1)[:: tensor.numel() // _SAMPLED | 1]
    return tensor.data_ptr(), tensor.shape, tensor.dtype, values.tolist()


def _safe_to_hand_over(name: str, scratch: Tensor) -> Tensor:
    """vLLM may rewrite all of a tensor's storage, and the kernel that it makes for experts keeps their biases."""
    if "bias" in name or cpu.keeps_what_it_packs(scratch):
        return scratch.clone()
    start = scratch.storage_offset() * scratch.itemsize
    own_storage = scratch.untyped_storage()[start : start + scratch.nbytes]
    return scratch.new_empty(0).set_(own_storage, 0, scratch.shape, scratch.stride())


def _dressed_as(form: Tensor, tensor: Tensor) -> Tensor:
    """With the class and the attributes by which vLLM knows `form`."""
    tensor.__class__, tensor.__dict__ = type(form), dict(vars(form))
    return tensor
