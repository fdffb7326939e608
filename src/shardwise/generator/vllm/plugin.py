"""What vLLM loads in each of its processes: a load format, and one method on its workers."""

import traceback
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.v1.worker.worker_base import WorkerBase

from shardwise.checkpoint.safetensors import open_weights
from shardwise.errors import InputError, RunError, ShardwiseError
from shardwise.generator.vllm import NAME
from shardwise.generator.vllm.rank import Rank
from shardwise.generator.vllm.settings import read_following
from shardwise.generator.vllm.weights import Weights
from shardwise.model.files import locate
from shardwise.wire import Refusal

_weights: WeakKeyDictionary[Any, Weights] = WeakKeyDictionary()  # by model


def register() -> None:
    register_model_loader(NAME)(Loader)
    WorkerBase.shardwise = _answer


class Loader(DummyModelLoader):  # type: ignore[misc]
    """Reads only the headers of the model's files. The values come with the first pull."""

    def __init__(self, load_config: Any) -> None:
        self.load_config = load_config
        if read_following(load_config.model_loader_extra_config) and NAME not in (envs.VLLM_PLUGINS or ()):
            raise InputError(f"set VLLM_PLUGINS={NAME}, or the server would answer with random weights")

    def load_weights(self, model: Any, model_config: Any) -> None:
        files = open_weights(
            locate(model_config.model) if not Path(model_config.model).is_dir() else Path(model_config.model)
        )
        # vLLM's dummy values would also replace constants that no file holds, such as an image's mean.
        scales = (
            each for layer in filter(is_deferred_attention_layer, model.modules()) for each in layer.parameters(False)
        )
        constants = [(each.data, each.data.clone()) for each in (*model.buffers(), *scales) if not each.is_meta]
        super().load_weights(model, model_config)
        for tensor, values in constants:
            tensor.copy_(values)
        _weights[model] = Weights(model, model_config, [piece for file in files for piece in file.pieces])

    def load_model(self, *arguments: Any, **keywords: Any) -> Any:
        model = super().load_model(*arguments, **keywords)
        _weights[model].note_repacking()
        return model


def _answer(worker: Any, method: str, arguments: list[Any]) -> dict[str, Any]:
    """An error is a value here: raised, it would put all of this worker's later replies out of step."""
    try:
        if not hasattr(worker, "shardwise_rank"):
            worker.shardwise_rank = Rank(worker.get_model(), _weights.get(worker.get_model()), worker.rank)
        with set_current_vllm_config(worker.vllm_config):
            return {"result": msgspec.to_builtins(getattr(worker.shardwise_rank, method)(*arguments))}
    except Exception as error:
        known = error if isinstance(error, ShardwiseError) else RunError(traceback.format_exc())
        return {"failure": msgspec.structs.astuple(Refusal.of(known))}
