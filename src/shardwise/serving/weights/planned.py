"""The worker's own boxes, written where vLLM's load plan says. vLLM then repacks them where they lie."""

import os
from collections import defaultdict
from math import prod
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.model_loader import reload

from shardwise.base.sizes import format_bytes
from shardwise.errors import RunError, listed
from shardwise.serving.weights import base
from shardwise.weights import device
from shardwise.weights.adapters.shard import Shard
from shardwise.weights.layout import Holding
from shardwise.weights.sync.rounds import Round


def enable(vllm_config: Any) -> bool:
    """Before the model is made: ask vLLM for direct reloads, where it has them and the user has not chosen."""
    if not hasattr(reload, "plan_loads"):
        return False
    offload = vllm_config.offload_config
    obstacles = (
        vllm_config.model_config.quantization,
        vllm_config.lora_config,
        vllm_config.speculative_config,
        vllm_config.weight_transfer_config,
        vllm_config.parallel_config.enable_eplb,
        offload.offload_backend != "auto" or offload.prefetch.offload_group_size or offload.uva.cpu_offload_gb,
    )
    if not any(obstacles):
        os.environ.setdefault("VLLM_RELOAD_MODE", "direct")
    return bool(envs.VLLM_RELOAD_MODE == "direct")


class Planned(base.Weights):
    keeps_bits = False  # vLLM may repack weights where they lie

    def __init__(self, model: Any, config: Any, files: Holding) -> None:
        """`model` is loaded. vLLM plans only within a reload, so this goes through one, on the dummy values."""
        self._model, self._config, self._on = model, config, device.current()
        self._shards: dict[str, list[Shard]] = {}
        self._whole: dict[str, Tensor] = {}  # on meta: what the plan cannot place box by box
        try:
            reload.start_reload(model)
            try:
                self._make_plan(base.whole_forms(model, config, files))
            finally:
                reload.finish_reload(model, config, self._on)
        except RuntimeError as error:
            raise base.UnsuitableError(f"vLLM cannot plan its loads ({error})") from None
        if moved := self._moved():
            raise base.UnsuitableError(f"vLLM moves {listed(moved)} at each reload")

    def notices(self, budget: int) -> list[str]:
        largest = max(self._whole, key=lambda name: self._whole[name].nbytes, default=None)
        if largest and (size := self._whole[largest].nbytes) > budget // 2:
            return [f"vLLM takes {largest} only whole, which takes {format_bytes(size)} beside the budget"]
        return []

    def in_place(self) -> dict[str, list[Shard]]:
        return self._shards

    def rounds(self, budget: int) -> tuple[list[Round], int]:
        return base.bucket_rounds(self._whole, budget, self._load) if self._whole else ([], 0)

    def begin(self) -> None:
        reload.start_reload(self._model)

    def finish(self) -> None:
        reload.finish_reload(self._model, self._config, self._on)
        if moved := self._moved():
            raise RunError(f"vLLM has moved {listed(moved)}, so its load plan is void; set VLLM_RELOAD_MODE=layerwise")

    def _make_plan(self, forms: dict[str, Tensor]) -> None:
        from vllm.distributed.weight_transfer.base import ParamMeta

        declared = [ParamMeta(name, form.dtype, tuple(form.shape)) for name, form in forms.items()]
        self._plan = reload.plan_loads(self._model, declared)
        for name, form in forms.items():
            if self._plan.get_boxes(name) is None:
                continue
            if shards := _shards_of(self._plan.get_dest(name), form):
                self._shards[name] = shards
            else:
                self._whole[name] = form

        covered: dict[base.LayerKey, int] = defaultdict(int)
        for entry in self._plan.entries.values():
            for write in entry.writes or ():
                covered[base.LayerKey(self._model.get_submodule(write.module), write.tensor)] += prod(write.dst.shape)
        self._check_coverage(covered, {name: forms[name] for name in self._whole if self._plan.get_dest(name) is None})
        self._addresses = {key: _address(key) for key in covered}

    def _check_coverage(self, covered: dict[base.LayerKey, int], unplanned: dict[str, Tensor]) -> None:
        """The plan does not say where its fallbacks go, so they are loaded once, and `load_weights` tells."""
        zeros = ((name, torch.zeros_like(form, device=self._on)) for name, form in unplanned.items())
        reported = self._model.load_weights(zeros) if unplanned else ()
        if reported is None:
            return
        named = dict(self._model.named_parameters(remove_duplicate=False))
        loaded = {id(named[name]) for name in reported if name in named}
        tensors = {key: tensor for key, tensor in base.tensors_of(self._model).items() if hasattr(tensor, "_ckpt")}
        counts = {key: covered.get(key, 0) for key, tensor in tensors.items() if id(tensor) not in loaded}
        base.check_coverage(self._model, tensors, counts)

    def _load(self, bucket: dict[str, Tensor]) -> None:
        reload.load_planned(self._model, self._plan, bucket.items())

    def _moved(self) -> list[str]:
        moved = [key for key, address in self._addresses.items() if _address(key) != address]
        return list(dict.fromkeys(f"{type(key.layer).__name__}.{key.name}" for key in moved))


def _shards_of(destinations: list[tuple[Any, Tensor]] | None, form: Tensor) -> list[Shard] | None:
    """None unless each box goes to a view of its own shape."""
    if destinations is None:
        return None
    shards = []
    for box, view in destinations:
        if tuple(view.shape) != tuple(stop - start for start, stop in box):
            return None
        shards.append(Shard(view, form.shape, [start for start, _ in box]))
    return shards


def _address(key: base.LayerKey) -> int | None:
    return None if key.tensor is None else key.tensor.untyped_storage().data_ptr()
