"""Where new weights go in one vLLM worker's model. There are three ways, and the first that works is taken.

1. In place: the worker's own boxes, straight into parameters that vLLM uses as they were loaded.
2. Through scratch: its own boxes of a layer that vLLM repacks, which then repacks them again.
3. Through `load_weights`: whole tensors in buckets, for a model whose loading code does more than copy.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.meta import SKIP_LOAD_TENSORS, to_meta_tensor

from shardwise import device
from shardwise.adapters.describe import describe
from shardwise.adapters.shard import Shard
from shardwise.adapters.tracing import Landing, UntraceableError, trace
from shardwise.errors import InputError, LayoutError, listed
from shardwise.generator.vllm import cpu
from shardwise.layout import Holding
from shardwise.sizes import format_bytes
from shardwise.sync.scratch import fill_rounds, room_for
from shardwise.sync.transfer import Round

_SAMPLED = 257
_CACHE_FRIENDLY_BYTES = 16 << 20


class _Key(NamedTuple):
    layer: Any
    name: str

    @property
    def tensor(self) -> Tensor | None:
        return getattr(self.layer, self.name, None)


class Weights:
    def __init__(self, model: Any, config: Any, files: Holding) -> None:
        """`model` has its parameters as they are loaded: vLLM has not processed them yet."""
        self._model, self._dtype, self._config, self._files = model, config.dtype, config, files
        self._on = device.current()
        self._obstacle: str | None = None
        self._repacked: dict[Any, dict[str, Tensor]] = {}  # for each such layer, its parameters' first form, on meta
        self._landings: dict[_Key, list[Landing]] = {}
        self._reloading = False
        cpu.make_repeatable(model, config)
        tensors = {
            _Key(layer, name): tensor
            for layer in model.modules()
            for name, tensor in (*layer._parameters.items(), *layer._buffers.items())
            if tensor is not None and tensor.numel()
        }
        try:
            if any(tensor.is_meta for tensor in tensors.values()):
                raise UntraceableError("it is quantised as it loads")
            self._landings = trace(model.load_weights, files, tensors)
            self._check_coverage(tensors)
        except UntraceableError as error:
            self._obstacle = str(error)
        self._landings = {key: landings for key, landings in self._landings.items() if landings}
        self._first = {key: (to_meta_tensor(tensors[key]), _looks(tensors[key])) for key in self._landings}

    def note_repacking(self) -> None:
        """Once vLLM has processed the parameters: see which layers it changed."""
        for layer in dict.fromkeys(key.layer for key, (_, looks) in self._first.items() if _looks(key.tensor) != looks):
            self._repacked[layer] = {key.name: form for key, (form, _) in self._first.items() if key.layer is layer}
            if not hasattr(layer, "quant_method") or self._config.quantization:
                self._obstacle = self._obstacle or "its weights are converted after they are loaded"

    def check(self, budget: int) -> list[str]:
        if self._obstacle:
            largest = max(self._files, key=lambda piece: piece.box.numel)
            # The bucket, and vLLM's own hold on a layer's tensors until it has them all.
            if (needed := 2 * largest.box.numel * self._dtype.itemsize) > budget:
                raise InputError(
                    f"this model must go through vLLM's load_weights ({self._obstacle}), which takes whole tensors; "
                    f"{largest.name} needs a budget of {needed} bytes, and there are {budget}"
                )
            return [f"whole tensors go through vLLM's load_weights, in buckets, because {self._obstacle}"]
        if (largest_layer := max(map(_nbytes, self._repacked.values()), default=0)) > budget // 2:
            return [f"vLLM repacks whole layers, which takes {format_bytes(largest_layer)} beside the budget"]
        return []

    def in_place(self) -> dict[str, list[Shard]]:
        kept = () if self._obstacle else (key for key in self._landings if key.layer not in self._repacked)
        return self._state({key: key.tensor for key in kept})

    def rounds(self, budget: int) -> tuple[list[Round], int]:
        """And the part of the budget that they take."""
        if self._obstacle:
            units = [
                {piece.name: torch.empty(piece.shape, dtype=self._dtype_of(piece), device="meta")}
                for piece in self._files
            ]
            groups = fill_rounds(units, room_for(units, budget // 2), self._on)
            wholes = [{name: tensor for _, unit in group for name, tensor in unit.items()} for group in groups]
            return [_round(each, partial(self._load_bucket, each)) for each in wholes], budget // 2
        layers, units = list(self._repacked), list(self._repacked.values())
        room, rounds = room_for(units, min(budget // 2, _CACHE_FRIENDLY_BYTES)), []
        for group in fill_rounds(units, room, self._on):
            landed = {layers[at]: _as_parameters(unit, units[at]) for at, unit in group}
            tensors = {_Key(layer, name): tensor for layer, unit in landed.items() for name, tensor in unit.items()}
            padded = [tensor for key, tensor in tensors.items() if self._covered(key) < tensor.numel()]
            each = _round(self._state(tensors), partial(_repack, landed))
            rounds.append(each._replace(begin=partial(torch._foreach_zero_, padded)) if padded else each)
        return rounds, min(room, budget // 2)

    @contextmanager
    def renewing(self) -> Iterator[None]:
        """Around a pull. Afterwards, all that the model derives from its weights is made again."""
        try:
            with torch.no_grad():
                yield
        finally:
            if self._reloading:  # also after a failure, as this puts the model's own tensors back
                self._reloading = False
                reload.finalize_layerwise_reload(self._model, self._config)
        with torch.no_grad():
            for layer in self._model.modules():
                if layer not in self._repacked or self._obstacle:
                    cpu.renew_packed_copy(layer)
            for layer in filter(is_deferred_attention_layer, () if self._obstacle else self._model.modules()):
                layer.process_weights_after_loading(self._dtype)
        device.synchronize({self._on} - {device.HOST})

    def _load_bucket(self, tensors: dict[str, Tensor]) -> None:
        if not self._reloading:
            self._reloading = True
            reload.initialize_layerwise_reload(self._model)
        self._model.load_weights((name, tensor.clone()) for name, tensor in tensors.items())  # it may keep them

    def _dtype_of(self, piece: Any) -> torch.dtype:
        """A vector that the files keep in fp32, such as a router's bias, stays so."""
        stored = device.dtype_named(piece.dtype)
        if not stored.is_floating_point:
            return stored
        narrow = any(each.dtype in ("bfloat16", "float16") for each in self._files[:8])
        dtype: torch.dtype = stored if stored == torch.float32 and narrow else self._dtype
        return dtype

    def _state(self, tensors: dict[_Key, Any]) -> dict[str, list[Shard]]:
        state = defaultdict(list)
        for key, tensor in tensors.items():
            for landing in self._landings[key]:
                state[landing.name].append(landing.shard_of(tensor))
        return dict(state)

    def _covered(self, key: _Key) -> int:
        return sum(prod(landing.size) for landing in self._landings[key])

    def _check_coverage(self, tensors: dict[_Key, Tensor]) -> None:
        paths = {layer: path for path, layer in self._model.named_modules()}
        unfilled = []
        for key in self._landings:
            padded = isinstance(key.layer, VocabParallelEmbedding) or hasattr(key.layer, "w13_weight")
            derived = is_deferred_attention_layer(key.layer) or key.name in SKIP_LOAD_TENSORS
            short = self._covered(key) < tensors[key].numel() and not (padded and self._landings[key])
            # The last ranks' rows of a small vocabulary can all be padding.
            if short and key.name in key.layer._parameters and not derived and not _all_padding(key.layer):
                unfilled.append(f"{paths[key.layer]}.{key.name}")
        if unfilled:
            raise LayoutError(f"the model's files do not fill vLLM's {listed(unfilled)}")


def _all_padding(layer: Any) -> bool:
    return isinstance(layer, VocabParallelEmbedding) and not layer.shard_indices.num_org_elements


def _looks(tensor: Tensor | None) -> object:
    """Enough to tell whether it was replaced, or shuffled where it lies."""
    if tensor is None or not tensor.is_contiguous():
        return tensor is not None and (tensor.data_ptr(), tensor.stride(), id(tensor))
    values = tensor.data.view(-1)[:: tensor.numel() // _SAMPLED | 1]
    return tensor.data_ptr(), tensor.shape, tensor.dtype, values.tolist()


def _nbytes(unit: dict[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in unit.values())


def _round(state: Any, finish: Any) -> Round:
    described = describe(state)
    return Round(described.pieces, described.views, finish)


def _as_parameters(tensors: dict[str, Tensor], forms: dict[str, Tensor]) -> dict[str, Tensor]:
    for name, tensor in tensors.items():
        tensor.__class__, tensor.__dict__ = type(forms[name]), dict(vars(forms[name]))
    return tensors


def _repack(landed: dict[Any, dict[str, Tensor]]) -> None:
    """The results are copied into the tensors that the layer had, as captured graphs hold their addresses."""
    for layer, plain in landed.items():
        kept = dict(layer._parameters)
        memory = {name: cpu.safe_to_repack(tensor.data) for name, tensor in plain.items()}
        layer._parameters.update(_as_parameters(memory, plain))
        try:
            layer.quant_method.process_weights_after_loading(layer)
            for name in plain.keys() & kept.keys():
                kept[name].data.copy_(getattr(layer, name))
        finally:
            layer._parameters.clear()
            layer._parameters.update(kept)
