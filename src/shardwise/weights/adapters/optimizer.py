"""A `torch.optim` optimizer's state, keyed by the names of the parameters and not by their positions."""

from collections.abc import Collection, Mapping, Sequence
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
IMPLEMENTATION = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


class Flattened(NamedTuple):
    tensors: dict[str, Any]  # each a tensor, or a list of Shards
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
            values[f"{PREFIX}group/{index}"] = {k: v for k, v in group.items() if k not in IMPLEMENTATION}
        for index, key, name, _ in self._members:
            entries = self._current["state"].get(key, {})
            held = {entry: value for entry, value in entries.items() if isinstance(value, torch.Tensor)}
            tensors |= {f"{PREFIX}{entry}/{name}": value for entry, value in held.items()}
            values[f"{PREFIX}parameter/{name}"] = record_of(index, entries)
        return Flattened(tensors, values)

    def has_layout_of(self, saved: Mapping[str, Any]) -> bool:
        """Whether the saved random generators suit these ranks, if they are as many."""
        return True

    def targets(self, saved: Mapping[str, Any]) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """Tensors to fill, and the state dict that holds them. The optimizer is not changed yet."""
        check_saved(saved, [name for _, _, name, _ in self._members])
        groups = [dict(group) for group in self._current["param_groups"]]
        for index, group in enumerate(groups):
            settings = saved_settings(saved, index, [name for at, _, name, _ in self._members if at == index], group)
            check_kind(self._optimizer.defaults, settings)
            group.update(settings)

        tensors, state = dict(self.masters), {}
        for index, key, name, parameter in self._members:
            record = saved[f"{PREFIX}parameter/{name}"]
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


def record_of(group: int, entries: Mapping[str, Any], shape: list[int] | None = None) -> dict[str, Any]:
    """What it takes to make a parameter's state again. `shape` is that of all ranks' parts, if these are parts."""
    held = {entry: value for entry, value in entries.items() if isinstance(value, torch.Tensor)}
    return {
        "group": group,
        "tensors": {
            entry: [shape if shape and value.ndim else list(value.shape), device.dtype_name(value.dtype)]
            for entry, value in held.items()
        },
        "values": {entry: value for entry, value in entries.items() if entry not in held},
    }


def check_saved(saved: Mapping[str, Any], names: Sequence[str]) -> None:
    if missing := [name for name in dict.fromkeys(names) if f"{PREFIX}parameter/{name}" not in saved]:
        raise LayoutError(f"the checkpoint has no optimizer state for {listed(missing)}")


def check_kind(needed: Collection[str], settings: Mapping[str, Any]) -> None:
    if settings and (unknown := set(needed) - settings.keys() - IMPLEMENTATION):
        raise LayoutError(f"the checkpoint is of another kind of optimizer: it has no {listed(sorted(unknown))}")


def saved_settings(
    saved: Mapping[str, Any], index: int, names: Sequence[str], group: Mapping[str, Any]
) -> dict[str, Any]:
    """For the group at `index`, which has these parameters.

    They may have been in several groups, as Megatron's experts are, if those agree on all settings that this one has.
    """
    origins = {saved[f"{PREFIX}parameter/{name}"]["group"]: name for name in names} or {index: ""}
    first, *others = origins
    settings = dict(saved.get(f"{PREFIX}group/{first}", {}))
    for origin in others:
        theirs = saved[f"{PREFIX}group/{origin}"]
        if differing := [key for key in group if settings.get(key) != theirs.get(key)]:
            raise LayoutError(
                f"{origins[origin]} was in another parameter group than {origins[first]} when the checkpoint was "
                f"saved, with another {listed(differing)}"
            )
    return settings


def scalar_device(parameter: torch.Tensor, group: Mapping[str, Any]) -> torch.device:
    """Where torch keeps a step count."""
    return parameter.device if group.get("fused") or group.get("capturable") else device.HOST


def _blank(parameter: torch.Tensor, shape: list[int], dtype: torch.dtype, group: dict[str, Any]) -> torch.Tensor:
    if shape == list(parameter.shape) and (shape or isinstance(parameter, DTensor)):
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    if shape:
        return parameter.detach().new_empty(shape, dtype=dtype)
    return torch.empty((), dtype=dtype, device=scalar_device(parameter, group))
