"""verl's Megatron keys, for a job that is given `shardwise.trainer.backend=megatron`."""

from typing import Any

from shardwise.cli.from_verl.arguments import Arguments
from shardwise.cli.from_verl.keys import ACTOR, DTYPES
from shardwise.errors import InputError

_ENGINE = f"{ACTOR}.megatron"
_LAYERS = f"{_ENGINE}.override_transformer_config"


def is_wanted(given: Arguments) -> bool:
    return bool(given.ours("trainer.backend") == "megatron")


def translate_megatron(given: Arguments) -> dict[str, Any]:
    """These override what was translated for FSDP2."""
    if given.get(f"{_ENGINE}.router_replay.mode", default="disabled") == "R2":
        raise InputError(f"{_ENGINE}.router_replay.mode=R2 is refused; shardwise replays the generator's routing, R3")
    values = {
        "trainer.tp": given.get(f"{_ENGINE}.tensor_model_parallel_size", default=1),
        "trainer.pp": given.get(f"{_ENGINE}.pipeline_model_parallel_size", default=1),
        "trainer.ep": given.get(f"{_ENGINE}.expert_model_parallel_size", default=1),
        "trainer.gradient_checkpointing": given.get(f"{_LAYERS}.recompute_granularity", kind=str) is not None,
        "trainer.replicas": None,
        "trainer.offload.params": None,
        "trainer.offload.reference": None,
    }
    if dtype := given.get(f"{_ENGINE}.dtype"):
        values["model.dtype"] = given.choice(f"{_ENGINE}.dtype", dtype, DTYPES)
    return values
