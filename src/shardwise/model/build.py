from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from shardwise.model.files import has_vision, read_config


def on_meta(folder: str | Path, dtype: torch.dtype, config: Any = None) -> Any:
    """The model with no memory yet. It stays in eval mode: dropout would make the trainer another policy."""
    config = config or read_config(Path(folder))
    kind = transformers.AutoModelForImageTextToText if has_vision(config) else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(config, dtype=dtype, trust_remote_code=False)
    for parameter in model.parameters():  # some models fix a parameter's dtype, which FSDP2 would not respect
        parameter.data = parameter.data.to(dtype)
    return model.eval()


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
