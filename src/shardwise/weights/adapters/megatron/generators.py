"""The random generators that Megatron keeps beside torch's, for dropout in the layers that it splits."""

import sys
from typing import Any

import torch

PREFIX = "megatron-"


def capture() -> dict[str, torch.Tensor]:
    return {
        PREFIX + name: each.get_state() if isinstance(each, torch.Generator) else each.clone()
        for name, each in _tracked().items()
    }


def reinstate(name: str, state: torch.Tensor) -> None:
    generator = _tracked()[name.removeprefix(PREFIX)]
    if isinstance(generator, torch.Generator):
        generator.set_state(state)
    else:
        generator.copy_(state)


def _tracked() -> dict[str, Any]:
    """Each is a state, or under CUDA graphs a generator."""
    tracker = getattr(sys.modules.get("megatron.core.tensor_parallel.random"), "_CUDA_RNG_STATE_TRACKER", None)
    return dict(tracker.get_states()) if tracker else {}
