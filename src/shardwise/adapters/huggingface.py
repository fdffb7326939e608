"""What a transformers model knows about its tensors: their names in files, their ties, their buffers.

Nothing here imports transformers unless the caller already has.
"""

import json
import sys
from typing import Any

import torch
from torch import nn

from shardwise.adapters import experts
from shardwise.adapters.module import plain_names, stored_tensors

_EXPERT_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


def is_pretrained(module: object) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


class FileNames:
    """Runs the model's loading rules backwards, from a name in memory to the name in its files."""

    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange, WeightRenaming

        rules = get_model_conversion_mapping(model, add_legacy=False)[::-1]
        self._renamings = [
            rule.reverse_transform()
            for rule in rules
            if isinstance(rule, WeightRenaming) and not isinstance(rule, PrefixChange)
        ]
        self._unstackings = [
            rule.reverse_transform()
            for rule in rules
            if [type(step).__name__ for step in getattr(rule, "operations", ())] in _EXPERT_STACKING
        ]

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
        names.of(name): list(tensors[key].shape)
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
    }


def other_names(model: Any, name: str) -> list[str]:
    """What files may call a tensor besides: the weight it is tied to, and both with or without the base prefix."""
    tied = (getattr(model, "all_tied_weights_keys", None) or {}).get(name)
    names, prefix = [name, tied] if tied else [name], f"{model.base_model_prefix}."
    return [*names[1:], *(each.removeprefix(prefix) if each.startswith(prefix) else prefix + each for each in names)]


def compute_buffers(module: nn.Module, model: Any = None) -> set[int]:
    """Fill the buffers that no file holds, such as rotary frequencies. Returns the `id` of each."""
    model = module if is_pretrained(module) else model
    filled = set().union(*(compute_buffers(child, model) for child in module.children()))
    if model is not None and module._non_persistent_buffers_set:
        # The mark keeps transformers' initialisers away from a tensor, and we want only the buffers.
        unmarked: list[Any] = [p for p in module.parameters() if not getattr(p, "_is_hf_initialized", False)]
        for parameter in unmarked:
            parameter._is_hf_initialized = True
        with torch.no_grad():
            model._init_weights(module)
        for parameter in unmarked:
            del parameter._is_hf_initialized
        filled |= {id(module._buffers.get(name)) for name in module._non_persistent_buffers_set}
    return filled
