"""What vLLM would refuse late, or get wrong. Nothing here imports vLLM or torch."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from shardwise.errors import InputError

_OLDEST_USABLE = (0, 31)  # older ones lack calls that the plug-ins make
_OLDEST_TESTED, _NEWEST_TESTED = (0, 32), (0, 35)
_LEAST_TEMPERATURE, _MOST_TEMPERATURE = 0.01, 2.0
_DECIDED_BY_THE_RUN = {
    "model": "model.path",
    "dtype": "model.dtype",
    "tensor_parallel_size": "generator.tp",
    "data_parallel_size": "generator.replicas",
    "pipeline_parallel_size": "generator.tp",
    "load_format": "the weight sync",
    "model_loader_extra_config": "the weight sync",
    "generation_config": "the rollout section",
    "override_generation_config": "the rollout section",
    "logprobs_mode": "the rollout section",
}

log = logging.getLogger(__name__)


def check_version(version: str) -> list[str]:
    """Refuse a vLLM that is known not to work. Returns a notice for one that has not been tested."""
    tested = "{}.{} to {}.{}".format(*_OLDEST_TESTED, *_NEWEST_TESTED)
    numbers = re.match(r"(\d+)\.(\d+)", version)
    # Built from a checkout with no tags, any vLLM calls itself "dev" or 0.1.dev.
    release = (int(numbers[1]), int(numbers[2])) if numbers and not version.startswith("0.1.dev") else None
    if release and release < _OLDEST_USABLE:
        raise InputError(f"vLLM {version} is too old for shardwise; install one from {tested}")
    if release and _OLDEST_TESTED <= release <= _NEWEST_TESTED:
        return []
    return [f"vLLM {version} has not been tested with shardwise, as {tested} have; try `shardwise check` with it"]


def check_settings(engine_args: Mapping[str, Any], temperature: float, val_temperature: float) -> None:
    """The faults of a run's config that are vLLM's own."""
    for name, key in _DECIDED_BY_THE_RUN.items():
        if name in engine_args:
            raise InputError(f"generator.engine_args cannot set {name}, which comes from {key}")
    if engine_args.get("enable_batch_sharded_sampling"):
        raise InputError(
            "generator.engine_args cannot set enable_batch_sharded_sampling: "
            "vLLM could then draw tokens that the tokenizer lacks, or that stand for images"
        )
    for key, value in (("rollout.temperature", temperature), ("val.temperature", val_temperature)):
        if value > _MOST_TEMPERATURE:
            raise InputError(f"{key}={value:g}: vLLM takes at most {_MOST_TEMPERATURE:g}")
    if temperature < _LEAST_TEMPERATURE:
        raise InputError(
            f"rollout.temperature={temperature:g}: vLLM would sample at {_LEAST_TEMPERATURE:g}, its least, "
            "and the trainer would learn from another distribution"
        )
    if 0 < val_temperature < _LEAST_TEMPERATURE:
        log.warning("val.temperature=%g: vLLM samples at %g, its least above 0", val_temperature, _LEAST_TEMPERATURE)


def check_on_accelerator(dtype: str, lora_rank: int | None) -> None:
    """The faults of a run whose vLLM is not on a CPU."""
    if lora_rank and dtype == "float32":
        raise InputError("lora.rank needs model.dtype=bfloat16 here: vLLM's LoRA kernels for a GPU take no float32")
