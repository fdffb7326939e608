"""A `torch.optim` optimizer's state, keyed by the names of the parameters and not by their positions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwise.errors import LayoutError, listed
from shardwise.weights import device
from shardwise.weights.adapters.module import plain_names, reshard

PREFIX = "optimizer/"
# These choose a kernel, which suits the machine and not the run.
_IMPLEMENTATION = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


class Flattened(NamedTuple):
    tensors: dict[str, torch.Tensor]
    values: dict[str, Any]  # everything that is not a tensor, and what it takes to make the tensors again


class OptimizerState:
    def __init__(self, optimizer: Optimizer, model: nn.Module | None) -> None:
        self._optimizer = optimizer
        named: dict[str, nn.Parameter] = {}
        if model is not None:
            reshard(model)
            named = dict(model.named_parameters())
        names = {id(named[name]): plain for name, plain in plain_names(named).items()}
        self._current = optimizer.state_dict()
        self._members: list[tuple[int, Any, str, torch.Tensor]] = []  # group, key in the state dict, name, parameter
        # A parameter that is not the model's, such as an fp32 master, has only its position, and is state too.
        self.masters: dict[str, torch.Tensor] = {}
        for index, (group, packed) in enumerate(
            zip(optimizer.param_groups, self._current["param_groups"], strict=True)
        ):
            for position, (parameter, key) in enumerate(zip(group["params"], packed["params"], strict=True)):
                name = names.get(id(parameter), f"#{index}.{position}")
                self._members.append((index, key, name, parameter))
                if id(parameter) not in names:
                    self.masters[f"{PREFIX}master/{name}"] = parameter

    def flatten(self) -> Flattened:
        tensors, values = dict(self.masters), {}
        values[PREFIX + "other"] = {k: v for k, v in self._current.items() if k not in ("state", "param_groups")}
        for index, group in enumerate(self._current["param_groups"]):
            values[f"{PREFIX}group/{index}"] = {k: v for k, v in group.items() if k not in _IMPLEMENTATION}
        for index, key, name, _ in self._members:
            entries = self._current["state"].get(key, {})
            held = {entry: value for entry, value in entries.items() if isinstance(value, torch.Tensor)}
            tensors |= {f"{PREFIX}{entry}/{name}": value for entry, value in held.items()}
            values[f"{PREFIX}parameter/{name}"] = {
                "group": index,
                "tensors": {
                    entry: [list(value.shape), device.dtype_name(value.dtype)] for entry, value in held.items()
                },
                "values": {entry: value for entry, value in entries.items() if entry not in held},
            }
        return Flattened(tensors, values)

    def targets(self, saved: Mapping[str, Any]) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """Tensors to fill, and the state dict that holds them. The optimizer is not changed yet."""
        if missing := [name for _, _, name, _ in self._members if f"{PREFIX}parameter/{name}" not in saved]:
            raise LayoutError(f"the checkpoint has no optimizer state for {listed(missing)}")
        groups = [dict(group) for group in self._current["param_groups"]]
        origins = {index: saved[f"{PREFIX}parameter/{name}"]["group"] for index, _, name, _ in self._members}
        for index, group in enumerate(groups):
            settings = saved.get(f"{PREFIX}group/{origins.get(index, index)}", {})
            if unknown := self._optimizer.defaults.keys() - settings.keys() - _IMPLEMENTATION if settings else None:
                raise LayoutError(
                    f"the checkpoint is of another kind of optimizer: it has no {listed(sorted(unknown))}"
                )
            group.update(settings)

        tensors, state = dict(self.masters), {}
        for index, key, name, parameter in self._members:
            record = saved[f"{PREFIX}parameter/{name}"]
            if record["group"] != origins[index]:
                raise LayoutError(f"{name} was in another parameter group when the checkpoint was saved")
            entries = dict(record["values"])
            for entry, (shape, dtype) in record["tensors"].items():
                tensor = self._current["state"].get(key, {}).get(entry)
                if not isinstance(tensor, torch.Tensor) or list(tensor.shape) != shape:
                    tensor = _blank(parameter, shape, device.dtype_named(dtype), groups[index])
                entries[entry] = tensors[f"{PREFIX}{entry}/{name}"] = tensor
            if entries:
                state[key] = entries
        return tensors, {**saved[PREFIX + "other"], "state": state, "param_groups": groups}

    def adopt(self, state_dict: dict[str, Any]) -> None:
        """Through `load_state_dict`, so that an optimizer that wraps others can pass the state on."""
        self._optimizer.load_state_dict(state_dict)
        for _, key, _, parameter in self._members:
            # torch casts state to its parameter's dtype, which would round fp32 moments of bf16 weights.
            loaded = self._optimizer.state.get(parameter, {})
            for entry, ours in state_dict["state"].get(key, {}).items():
                if isinstance(theirs := loaded.get(entry), torch.Tensor) and isinstance(ours, torch.Tensor):
                    unchanged = (theirs.dtype, theirs.device) == (ours.dtype, ours.device)
                    loaded[entry] = theirs if unchanged else ours


def _blank(parameter: torch.Tensor, shape: list[int], dtype: torch.dtype, group: dict[str, Any]) -> torch.Tensor:
    if shape == list(parameter.shape) and (shape or isinstance(parameter, DTensor)):
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    if shape:
        return parameter.detach().new_empty(shape, dtype=dtype)
    on_device = group.get("fused") or group.get("capturable")
    return torch.empty((), dtype=dtype, device=parameter.device if on_device else device.HOST)
