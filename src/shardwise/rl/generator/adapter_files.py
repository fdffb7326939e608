"""Give a generator with no trainer its LoRA adapters."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from shardwise.rl.model.lora import Adapters


@torch.no_grad()
def read_adapters(adapters: Adapters, folder: str | None) -> None:
    """From a folder that an export wrote. With none they change nothing, as at the start of a run."""
    if folder is None:
        for parameter in adapters.parameters():
            parameter.zero_()
        return
    stored = load_file(Path(folder, adapters.facts.WEIGHTS))
    adapters.load_state_dict({name.removeprefix(adapters.facts.PREFIX): each for name, each in stored.items()})
