"""What vLLM loads in each of its processes: a load format, and one method on its workers."""

import traceback
from typing import Any

import msgspec
import vllm
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.v1.worker.worker_base import WorkerBase

from shardwise.base.wire import Refusal
from shardwise.errors import InputError, RunError, ShardwiseError
from shardwise.serving import NAME
from shardwise.serving.checks import check_version


def register() -> None:
    """Every vLLM beside shardwise calls this, so one that is too old is refused only when it asks for the format."""
    try:
        check_version(vllm.__version__)
    except InputError:
        register_model_loader(NAME)(_Refusing)
        return
    from shardwise.serving.loader import Loader

    register_model_loader(NAME)(Loader)
    WorkerBase.shardwise = _answer


class _Refusing(DummyModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any) -> None:
        check_version(vllm.__version__)


def _answer(worker: Any, method: str, arguments: list[Any]) -> dict[str, Any]:
    """An error is a value here: raised, it would put all of this worker's later replies out of step."""
    from shardwise.serving import runner
    from shardwise.serving.loader import weights_of
    from shardwise.serving.rank import Rank

    try:
        if not hasattr(worker, "shardwise_rank"):
            worker.shardwise_rank = Rank(worker.get_model(), weights_of.get(worker.get_model()), worker.rank)
        with set_current_vllm_config(worker.vllm_config):
            if method in runner.METHODS:
                return {"result": runner.METHODS[method](worker)}
            return {"result": msgspec.to_builtins(getattr(worker.shardwise_rank, method)(*arguments))}
    except Exception as error:
        known = error if isinstance(error, ShardwiseError) else RunError(traceback.format_exc())
        return {"failure": msgspec.structs.astuple(Refusal.of(known))}
