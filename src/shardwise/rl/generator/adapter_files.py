"""Give a generator with no trainer its LoRA adapters."""

from pathlib import Path

import torch

from shardwise.rl.model.lora import Adapters


@torch.no_grad()
def read_adapters(adapters: Adapters, folder: str | None) -> None:
    """From a folder that an export wrote. With none they change nothing, as at the start of a run."""
    if folder is None:
        for parameter in adapters.parameters():
            parameter.zero_()
        return
    adapters.read(Path(folder))
