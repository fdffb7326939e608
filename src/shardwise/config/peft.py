"""A peft `LoraConfig` under our keys."""

import dataclasses
import logging
import math
from typing import Any

from shardwise.base import extras
from shardwise.errors import InputError

ALL_LINEAR = "all-linear"
_PEFTS_CHOICE = "peft-default"
_MAPPED = ("r", "lora_alpha", "use_rslora", "target_modules", "target_parameters", "lora_dropout")
# These describe the model or the file, and change nothing that is trained.
_DESCRIPTIVE = ("task_type", "base_model_name_or_path", "revision", "inference_mode", "fan_in_fan_out", "peft_version")

log = logging.getLogger(__name__)


def lora_values(lora: Any) -> dict[str, Any]:
    """By dotted key, for a `LoraConfig`; or for `all-linear`, which stands for peft's defaults on those layers."""
    peft = extras.load("peft", "lora", "lora=")
    if lora == ALL_LINEAR:
        lora = peft.LoraConfig(target_modules=ALL_LINEAR)
    if type(lora) is not peft.LoraConfig:
        raise InputError(f"lora= takes a peft LoraConfig or {ALL_LINEAR!r}, not {lora!r:.80}")
    usual = peft.LoraConfig()
    for field in dataclasses.fields(lora):
        value = getattr(lora, field.name)
        if field.name not in (*_MAPPED, *_DESCRIPTIVE) and value != getattr(usual, field.name):
            raise InputError(f"lora=: {field.name}={value!r:.60} is refused; the adapters are plain LoRA of one rank")
    if lora.lora_dropout:
        log.warning("lora=: lora_dropout has no effect, as dropout would make the trainer another policy")
    alpha = lora.lora_alpha * math.sqrt(lora.r) if lora.use_rslora else lora.lora_alpha  # we divide by the rank
    return {"lora.rank": lora.r, "lora.alpha": alpha, "lora.targets": _targets(lora)}


def _targets(lora: Any) -> list[str]:
    modules, parameters = lora.target_modules, sorted(lora.target_parameters or ())
    if modules is None:
        return parameters or [_PEFTS_CHOICE]
    if modules == ALL_LINEAR:
        return [ALL_LINEAR, *parameters]
    if isinstance(modules, str):
        raise InputError(f"lora=: target_modules={modules!r} is a regular expression; list the modules' names")
    if not (modules or parameters):
        raise InputError("lora=: target_modules is empty")
    return [*sorted(modules), *parameters]
