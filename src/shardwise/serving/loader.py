"""The load format: a model with dummy values, and the way in which a publisher's will get into it."""

from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from vllm import envs
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from shardwise.errors import InputError
from shardwise.serving import NAME, files
from shardwise.serving.settings import DEQUANTISING, read_following
from shardwise.serving.weights import cpu, planned
from shardwise.serving.weights.base import UnsuitableError, Weights
from shardwise.serving.weights.traced import Traced
from shardwise.serving.weights.whole import Whole
from shardwise.weights.layout import Holding

weights_of: WeakKeyDictionary[Any, Weights] = WeakKeyDictionary()  # by model


class Loader(DummyModelLoader):  # type: ignore[misc]
    """Reads only the headers of the model's files. The values come with the first pull, or are dequantised."""

    def __init__(self, load_config: Any) -> None:
        self.load_config = load_config
        if read_following(load_config.model_loader_extra_config) and NAME not in (envs.VLLM_PLUGINS or ()):
            raise InputError(f"set VLLM_PLUGINS={NAME}, or the server would answer with random weights")
        self._files: Holding = []
        self._plans = False
        self._traced: Traced | None = None
        self._obstacle = ""

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        """vLLM makes the model, calls `load_weights`, and processes what was loaded."""
        place = model_config.model, model_config.revision, self.load_config.download_dir
        self._files = files.read_headers(*place, dequantised=not model_config.model_arch_config.quantization_config)
        self._plans = planned.enable(vllm_config)
        model = super().load_model(vllm_config, model_config, prefix)
        weights = self._choose(model, model_config)
        if budget := self.load_config.model_loader_extra_config.get(DEQUANTISING):
            files.fill_dequantised(weights, Path(model_config.model), budget)
        else:
            weights_of[model] = weights
        return model

    def load_weights(self, model: Any, model_config: Any) -> None:
        cpu.make_repeatable(model, model_config, keep_plain=self._plans)
        self._files = files.settle_tying(model, model_config, self._files)
        if not self._plans:
            try:
                self._traced = Traced(model, model_config, self._files)
            except UnsuitableError as error:
                self._obstacle = str(error)
        self._fill_with_dummies(model, model_config)
        if self._traced:
            self._traced.note_loaded()

    def _fill_with_dummies(self, model: Any, model_config: Any) -> None:
        """vLLM's dummy values would also replace constants that no file holds, such as an image's mean."""
        constants = list(model.buffers())
        for layer in filter(is_deferred_attention_layer, model.modules()):
            constants += layer.parameters(recurse=False)
        saved = [(each.data, each.data.clone()) for each in constants if not each.is_meta]
        super().load_weights(model, model_config)
        for tensor, values in saved:
            tensor.copy_(values)

    def _choose(self, model: Any, config: Any) -> Weights:
        try:
            if self._plans:
                return planned.Planned(model, config, self._files)
            if self._traced:
                self._traced.note_processed()
                return self._traced
        except UnsuitableError as error:
            self._obstacle = str(error)
        return Whole(model, config, files.without_unused(model, config, self._files), self._obstacle)
