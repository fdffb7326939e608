from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from shardwise.base.sizes import DEFAULT_BUDGET, parse_budget
from shardwise.rl.model.files import has_vision, read_config
from shardwise.weights.adapters.huggingface import kept_in_fp32
from shardwise.weights.adapters.module import stored_tensors
from shardwise.weights.checkpoint import conversions, quantised, safetensors, ties


def on_meta(folder: str | Path, dtype: torch.dtype, config: Any = None, kind: Any = None) -> Any:
    """The model with no memory yet, and with the dtypes and ties that `from_pretrained` would give it.

    With a `config` the folder is not read. The model stays in eval mode: dropout would make the trainer another policy.
    `kind` is one of transformers' auto classes, by default that of a language model.
    """
    model = _from_config(config or read_config(Path(folder)), dtype, kind)
    if config is None:
        _untie(model, Path(folder))
    return model


def fp32_parameters(folder: str | Path, dtype: torch.dtype) -> set[str]:
    """The names of the parameters that stay in fp32 when the model computes in the narrower `dtype`."""
    if dtype == torch.float32:
        return set()
    parameters = _from_config(read_config(Path(folder)), dtype).named_parameters(remove_duplicate=False)
    return {name for name, parameter in parameters if parameter.dtype == torch.float32}


def auto_class(config: Any) -> Any:
    return transformers.AutoModelForImageTextToText if has_vision(config) else transformers.AutoModelForCausalLM


def _from_config(config: Any, dtype: torch.dtype, kind: Any = None) -> Any:
    with torch.device("meta"):
        model = (kind or auto_class(config)).from_config(config, dtype=dtype, trust_remote_code=False)
    kept = kept_in_fp32(model, dtype)
    for name, tensor in stored_tensors(model).items():
        if name in kept or tensor.dtype == torch.float32:  # the class may also have made it so by itself
            tensor.data = tensor.data.float()
        elif isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
    return model.eval()


def _untie(model: Any, folder: Path) -> list[str]:
    if not (model.all_tied_weights_keys and safetensors.has_weights(folder)):
        return []
    files = conversions.in_model_terms(quantised.open_dequantised(folder), model)
    return ties.untie_what_differs(model, files, parse_budget(DEFAULT_BUDGET))


def language_model(model: Any) -> Any:
    """The model without its head, and without a vision tower."""
    return model.get_decoder() if has_vision(model.config) else model.base_model


def blocks(model: Any) -> list[Any]:
    """The language model's layers, which every token passes through."""
    inner = language_model(model)
    names = {*(model._no_split_modules or ()), *(getattr(inner, "_no_split_modules", None) or ())}
    stacks = [module for module in inner.modules() if isinstance(module, nn.ModuleList) and len(module)]
    layers = [
        layer for stack in stacks for layer in stack if any(kind.__name__ in names for kind in type(layer).__mro__)
    ]
    return layers or list(max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=()))


def cache_bytes_a_token(config: Any, itemsize: int) -> int:
    """Keys and values of all layers; for latent attention, in the compressed form that vLLM keeps."""
    text = config.get_text_config()
    if latent := getattr(text, "kv_lora_rank", None):
        return int(text.num_hidden_layers * (latent + text.qk_rope_head_dim) * itemsize)
    if not (heads := getattr(text, "num_attention_heads", None)):
        return 0
    width = getattr(text, "head_dim", None) or text.hidden_size // heads
    return int(text.num_hidden_layers * 2 * (getattr(text, "num_key_value_heads", None) or heads) * width * itemsize)
