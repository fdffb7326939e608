"""Which layers `lora.targets` names."""

from typing import Any, NamedTuple

from torch import nn

from shardwise.errors import InputError
from shardwise.rl.model.build import blocks
from shardwise.rl.model.expert_adapters import can_be_adapted
from shardwise.weights.adapters import experts

ALL_LINEAR, PEFT_DEFAULT, EXPERTS = "all-linear", "peft-default", "experts"


class AdaptedLayers(NamedTuple):
    """All by the paths of modules, in the model's order."""

    linear: list[str]
    experts: dict[str, list[str]]  # with the names of the stacked matrices that are adapted


def find_targets(model: Any, names: list[str]) -> AdaptedLayers:
    """Only the language model's blocks are looked at. With no names: their linear layers, but no stacked experts."""
    inside = {module for block in blocks(model) for module in block.modules()}
    modules = {path: module for path, module in model.named_modules() if module in inside}
    linear = [
        path for path, module in modules.items() if type(module) is nn.Linear or type(module).__name__ == "Conv1D"
    ]
    stacked = [
        name
        for path, module in modules.items()
        for name, parameter in module.named_parameters(path, recurse=False)
        if experts.is_stacked(name, parameter.shape)
    ]
    chosen = set() if names else set(linear)
    for name in _with_peft_default(model, names):
        found = [*linear, *stacked] if name == ALL_LINEAR else _named(name, linear, stacked)
        if not found:
            known = [*dict.fromkeys(path.rpartition(".")[2] for path in linear), *([EXPERTS] if stacked else [])]
            raise InputError(f"lora.targets: the model's blocks have no linear layer {name!r}, only {', '.join(known)}")
        chosen.update(found)

    targets = AdaptedLayers([path for path in linear if path in chosen], {})
    for path, _, matrix in (name.rpartition(".") for name in stacked if name in chosen):
        if not can_be_adapted(modules[path]):
            raise InputError(
                f"lora.targets: {type(modules[path]).__name__} computes in a way of its own, and takes no adapters; "
                "name linear layers, or none for all of them"
            )
        targets.experts.setdefault(path, []).append(matrix)
    return targets


def _named(name: str, linear: list[str], stacked: list[str]) -> list[str]:
    """A name is the end of a path. One of stacked matrices must say `experts`, as a dense layer may be called alike."""
    found = [path for path in linear if _ends_with(path, name)]
    if EXPERTS in name.split("."):
        found += [each for each in stacked if _ends_with(each, name) or _ends_with(each.rpartition(".")[0], name)]
    return found


def _ends_with(path: str, name: str) -> bool:
    return f".{path}".endswith(f".{name}")


def _with_peft_default(model: Any, names: list[str]) -> list[str]:
    if PEFT_DEFAULT not in names:
        return names
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULTS

    kinds = [model.config.model_type, model.config.get_text_config().model_type]
    default = next((DEFAULTS[kind] for kind in kinds if kind in DEFAULTS), None)
    if default is None:
        raise InputError(f"lora.targets: peft has no default for a {kinds[0]} model; name the layers, or {ALL_LINEAR}")
    return [*(name for name in names if name != PEFT_DEFAULT), *default]
