"""The arguments that tell vLLM where its weights come from, and which adapters it will get."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch

from shardwise.errors import InputError
from shardwise.rl.generator.settings import GeneratorSetup
from shardwise.rl.model import rewriting
from shardwise.rl.model.build import on_meta
from shardwise.rl.model.lora import Adapters
from shardwise.serving import NAME
from shardwise.serving.settings import DEQUANTISING, DRIVEN
from shardwise.weights.adapters import experts
from shardwise.weights.checkpoint import quantised
from shardwise.weights.checkpoint.adapter import AdapterFacts

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def loading_arguments(setup: GeneratorSetup) -> dict[str, Any]:
    """A quantised release is given to vLLM as the model that is trained, which is the dequantised one."""
    folder, own_files = Path(setup.model.path), setup.files or setup.lora.rank
    if quantised.is_dequantised(folder):
        extra = {DEQUANTISING: setup.budget} if own_files else DRIVEN
        return {"load_format": NAME, "model_loader_extra_config": extra, "hf_config_path": _plain_config(folder)}
    if own_files:
        return {"load_format": "auto", "model_loader_extra_config": {}}
    return {"load_format": NAME, "model_loader_extra_config": DRIVEN}


def check_adapters(model: Any, facts: AdapterFacts, *, on_a_cpu: bool) -> None:
    """Refuse the LoRA that vLLM cannot run."""
    if on_a_cpu and any(experts.is_stacked(name, each.shape) for name, each in model.named_parameters()):
        raise InputError(
            "lora.rank: on a CPU vLLM has no kernel for a mixture of experts with adapters, on whichever layers "
            "they are; use generator.engine=builtin"
        )
    if any(each.matrices != ["gate_up_proj", "down_proj"] for each in facts.experts.values()):
        raise InputError(
            "lora.targets: vLLM takes adapters on experts only for gate_up_proj and down_proj together; "
            "name both or neither, or use generator.engine=builtin"
        )


def lora_arguments(setup: GeneratorSetup, dtype: torch.dtype, *, on_a_cpu: bool) -> dict[str, Any]:
    model = on_meta(setup.model.path, dtype)
    facts = Adapters(model, setup.lora, dtype).facts
    check_adapters(model, facts, on_a_cpu=on_a_cpu)
    largest = next((rank for rank in _LORA_RANKS if rank >= facts.rank), facts.rank)
    arguments: dict[str, Any] = {"enable_lora": True, "max_lora_rank": largest}
    if facts.experts:  # without it, most of vLLM's models refuse factors that are stacked as peft stacks them
        arguments["enable_mixed_moe_lora_format"] = True
    return arguments


def _plain_config(folder: Path) -> str:
    """A folder with the config alone, in the cache that this replica has to itself.

    `hf_overrides` could only set the quantisation to None, and some models ask whether the attribute is there.
    """
    plain = Path(os.environ["VLLM_CACHE_ROOT"], "config")
    plain.mkdir(exist_ok=True)
    shutil.copyfile(folder / "config.json", plain / "config.json")
    rewriting.drop_quantisation(plain)
    return str(plain)
