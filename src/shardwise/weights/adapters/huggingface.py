"""What a transformers model knows about its tensors: their names in files, their ties, their buffers.

Nothing here imports transformers unless the caller already has.
"""

import json
import re
import sys
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from shardwise.weights.adapters import experts
from shardwise.weights.adapters.module import derived_buffers, plain_names, stored_tensors

EXPERT_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


def is_pretrained(module: object) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def loading_rules(model: Any, *, legacy: bool = True) -> list[Any]:
    """The rules by which transformers turns the model's files into its tensors."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    # Some rules are found by class name, and FSDP2 gives what it shards a class of its own.
    sharded = {module: type(module) for module in model.modules() if isinstance(module, FSDPModule)}
    try:
        for module, kind in sharded.items():
            module.__class__ = kind.__bases__[-1]
        return list(get_model_conversion_mapping(model, add_legacy=legacy))
    finally:
        for module, kind in sharded.items():
            module.__class__ = kind


def steps_of(rule: Any) -> list[str]:
    return [type(step).__name__ for step in getattr(rule, "operations", ())]


class FileNames:
    """Runs the model's loading rules backwards, from a name in memory to the name in its files."""

    def __init__(self, model: Any) -> None:
        from transformers.core_model_loading import PrefixChange, WeightRenaming

        rules = loading_rules(model, legacy=False)[::-1]
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming) and not isinstance(rule, PrefixChange)]
        self._renamings = [rule.reverse_transform() for rule in renamings]
        self._unstackings = [rule.reverse_transform() for rule in rules if steps_of(rule) in EXPERT_STACKING]

    def of(self, name: str) -> str:
        for rule in self._renamings:
            name, _ = rule.rename_source_key(name)
        return name

    def of_expert(self, stacked_name: str, expert: int, matrix: int) -> str | None:
        """The name of one expert's matrix, or None if the files keep the experts stacked."""
        for rule in self._unstackings:
            pattern, matched = rule.rename_source_key(stacked_name)
            if matched:
                pattern = pattern.replace(rule.target_patterns[0], rule.target_patterns[matrix])
                return self.of(pattern.replace("*", str(expert)))
        return None


def export_facts(model: Any) -> dict[str, Any]:
    """What an export needs besides the tensors."""
    names, tensors = FileNames(model), stored_tensors(model)
    stacked = {
        name: {"shape": list(tensors[key].shape), "name_in_files": names.of(name)}
        for key, name in plain_names(tensors).items()
        if experts.is_stacked(name, tensors[key].shape) and names.of_expert(name, 0, 0) is None
    }
    config = json.loads(model.config.to_json_string())
    generation = getattr(model, "generation_config", None)
    return {
        "config": {"architectures": [type(model).__name__.removeprefix("FSDP")], **config},
        "generation_config": json.loads(generation.to_json_string()) if generation else None,
        "stacked_in_files": stacked,
        "buffers": [
            names.of(name) for key, name in plain_names(tensors).items() if not isinstance(tensors[key], nn.Parameter)
        ],
        "kept_in_fp32": {
            dtype: sorted(map(names.of, plain_names(kept_in_fp32(model, getattr(torch, dtype))).values()))
            for dtype in ("bfloat16", "float16")
        },
    }


def unadapted(name: str) -> str:
    """The name that a weight had before peft wrapped its layer."""
    return name.replace(".base_layer.", ".")


def tied_to(model: Any) -> dict[str, str]:
    """For each weight that the config ties to another, that other's name. `to_empty` unties them in memory."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {})


def kept_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """The tensors that the model's class wants in fp32 when the rest is loaded in `dtype`."""
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    floating = [name for name, tensor in stored_tensors(model).items() if tensor.is_floating_point()]
    return {name for name in floating if any(re.search(pattern, name) for pattern in patterns)}


def compute_buffers(module: nn.Module) -> set[int]:
    """Fill the buffers that no file holds, such as rotary frequencies. Returns the `id` of each."""
    if not is_pretrained(module):
        return set().union(*map(compute_buffers, module.children()))
    from transformers.initialization import guard_torch_init_functions

    # The mark keeps transformers' initialisers away from a tensor, and we want only the derived buffers.
    stored: list[Any] = list({id(tensor): tensor for tensor in stored_tensors(module).values()}.values())
    unmarked = [tensor for tensor in stored if not getattr(tensor, "_is_hf_initialized", False)]
    for tensor in unmarked:
        tensor._is_hf_initialized = True
    try:
        with torch.no_grad(), guard_torch_init_functions():
            _initialise_above_buffers(module, module)
    finally:
        for tensor in unmarked:
            del tensor._is_hf_initialized
    return set(map(id, derived_buffers(module).values()))


def _initialise_above_buffers(module: nn.Module, model: Any) -> bool:
    """Whether the module contains a derived buffer. Any module above one may be the one to fill it, as in Falcon-H1."""
    model = module if is_pretrained(module) else model
    below = [_initialise_above_buffers(child, model) for child in module.children()]
    if has_buffers := bool(module._non_persistent_buffers_set) or any(below):
        model._init_weights(module)
    return has_buffers
