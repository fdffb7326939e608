from pathlib import Path
from typing import Any

import torch
import transformers


def on_meta(folder: str | Path, dtype: torch.dtype) -> Any:
    """The model with no memory yet. It stays in eval mode: dropout would make the trainer another policy."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    for parameter in model.parameters():  # some models fix a parameter's dtype, which FSDP2 would not respect
        parameter.data = parameter.data.to(dtype)
    return model.eval()
