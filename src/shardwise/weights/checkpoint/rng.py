"""A rank's random generators, as tensors."""

import random
from collections.abc import Mapping

import numpy as np
import torch

from shardwise.weights import device
from shardwise.weights.adapters.megatron import generators as megatron

PREFIX = "rng/"


def capture(rank: int) -> dict[str, torch.Tensor]:
    _, keys, position, has_gauss, gauss = np.random.get_state()  # noqa: NPY002
    states = {
        "torch": torch.get_rng_state(),
        "python": torch.tensor(random.getstate()[1]),
        "numpy": torch.tensor([*map(int, keys), position, has_gauss, gauss], dtype=torch.float64),
        **megatron.capture(),
    }
    if (here := device.current()) != device.HOST:
        states[here.type] = device.rng_state(here)
    return {f"{PREFIX}{rank}/{name}": state for name, state in states.items()}


def reinstate(states: Mapping[str, torch.Tensor]) -> None:
    for key, state in states.items():
        match key.rpartition("/")[2]:
            case "torch":
                torch.set_rng_state(state)
            case "python":
                random.setstate((random.getstate()[0], tuple(state.tolist()), None))
            case "numpy":
                *keys, position, has_gauss, gauss = state.tolist()
                np.random.set_state(("MT19937", np.array(keys, np.uint32), int(position), int(has_gauss), gauss))  # noqa: NPY002
            case name if name.startswith(megatron.PREFIX):
                megatron.reinstate(name, state)
            case _:
                device.set_rng_state(device.current(), state)
