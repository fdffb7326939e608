"""Whole tensors through the model's `load_weights`, which vLLM processes layer by layer."""

import re
from collections import Counter
from typing import Any

from torch import Tensor
from vllm.model_executor.model_loader import reload

from shardwise.base.sizes import format_bytes
from shardwise.serving.weights import base, cpu
from shardwise.weights.adapters.shard import Shard
from shardwise.weights.layout import Holding
from shardwise.weights.sync.rounds import Round

_PART_OF_A_BLOCK = re.compile(r".*?\.\d+\.[^.]+")  # such as model.layers.3.mlp


class Whole(base.Weights):
    def __init__(self, model: Any, config: Any, files: Holding, reason: str) -> None:
        self._model, self._config, self._reason = model, config, reason
        # vLLM keeps what has come for a layer until it has all, so a layer's tensors must come together.
        self._forms = base.whole_forms(model, config, sorted(files, key=lambda piece: piece.name))
        self._reloading = False

    def notices(self, budget: int) -> list[str]:
        notices = [f"whole tensors go through vLLM's load_weights, in buckets, because {self._reason}"]
        if (excess := self._peak_bytes(budget) - budget) > 0:
            notices.append(
                f"vLLM holds whole layers as it loads, which takes about {format_bytes(excess)} beside the budget"
            )
        return notices

    def in_place(self) -> dict[str, list[Shard]]:
        return {}

    def rounds(self, budget: int) -> tuple[list[Round], int]:
        return base.bucket_rounds(self._forms, budget, self._load)

    def begin(self) -> None:
        self._reloading = True
        reload.initialize_layerwise_reload(self._model)

    def finish(self) -> None:
        self._end_reload()
        cpu.renew_packed_copies(self._model.modules())
        if not base.HAS_MODULE_HOOKS:  # such a vLLM ends a reload with the attention layers' hooks alone
            base.run_own_hook(self._model)

    def abandon(self) -> None:
        self._end_reload()

    def _load(self, bucket: dict[str, Tensor]) -> None:
        self._model.load_weights((name, tensor.clone()) for name, tensor in bucket.items())  # it may keep them

    def _end_reload(self) -> None:
        """This also puts the model's own tensors back."""
        if self._reloading:
            self._reloading = False
            reload.finalize_layerwise_reload(self._model, self._config)

    def _peak_bytes(self, budget: int) -> int:
        """The bucket, a layer's unsharded tensors while vLLM waits for the last, and the layer made of them."""
        layers: Counter[str] = Counter()
        for name, form in self._forms.items():
            part = _PART_OF_A_BLOCK.match(name)
            layers[part[0] if part else name] += form.nbytes
        bucket = max(budget // 2, *(form.nbytes for form in self._forms.values()))
        return bucket + 2 * max(layers.values())
