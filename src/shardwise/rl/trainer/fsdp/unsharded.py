"""A model that one rank holds whole, in the dtype that it computes in.

FSDP2 has nothing to gather or reduce there, but would copy every weight twice in a pass, and every gradient once.
Between passes the parameters are DTensors, as FSDP2's are, so nothing else needs to know.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from shardwise.rl.trainer.settings import Tier
from shardwise.weights import device
from shardwise.weights.adapters.module import ParameterPlace, materialise, slots_of


def suits(model: nn.Module, mesh: DeviceMesh, compute: torch.dtype, tier: Tier) -> bool:
    """Whether the model's parameters can be computed with where they are, and as they are."""
    return mesh.size() == 1 and tier == "none" and all(each.dtype == compute for each in model.parameters())


class Unsharded:
    def __init__(self, model: nn.Module, mesh: DeviceMesh) -> None:
        """Takes a model on the meta device, and leaves its parameters allocated but not filled."""
        materialise(model, device.current())
        model.to(device.current())  # for the buffers that were made on the host
        places: dict[nn.Parameter, list[ParameterPlace]] = {}
        for slot in slots_of(model).values():
            places.setdefault(slot.parameter, []).append(slot)
        self._places: dict[Any, list[ParameterPlace]] = {}  # a tied parameter has several
        for plain, slots in places.items():
            held = DTensor.from_local(plain.detach(), mesh["shard"], [Shard(0)])
            self._places[nn.Parameter(held, plain.requires_grad)] = slots
        self._lent: dict[Any, nn.Parameter] = {}
        self.release()
        model.register_forward_pre_hook(self._lend)

    def release(self) -> None:
        """After a pass: put the DTensors back, with the gradients so far."""
        for held, plain in self._lent.items():
            if plain.grad is not None:
                held.grad = DTensor(plain.grad, held._spec, requires_grad=False)
        self._lent = {}
        for held, slots in self._places.items():
            _fill(slots, held)

    def _lend(self, *_: object) -> None:
        """Put plain parameters over the same memory in their places. Autograd adds to their gradients in place."""
        if self._lent:
            return
        for held, slots in self._places.items():
            plain = self._lent[held] = nn.Parameter(held._local_tensor.detach(), held.requires_grad)
            if held.grad is not None:
                plain.grad = held.grad._local_tensor
            _fill(slots, plain)


def _fill(slots: list[ParameterPlace], parameter: nn.Parameter) -> None:
    for module, name in slots:
        module._parameters[name] = parameter
