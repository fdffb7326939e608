"""The tensors of an `nn.Module`, under the names that its author gave them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_DDP = "module."


class ParameterPlace(NamedTuple):
    """The place of a parameter, which stays while sharding and gathering put other objects into it."""

    module: nn.Module
    name: str

    @property
    def parameter(self) -> Any:
        return self.module._parameters[self.name]


def slots_of(model: nn.Module) -> dict[str, ParameterPlace]:
    """The place of each parameter, by the parameter's name. A tied one has several."""
    paths = {name: name.rpartition(".") for name, _ in model.named_parameters(remove_duplicate=False)}
    return {name: ParameterPlace(model.get_submodule(path), leaf) for name, (path, _, leaf) in paths.items()}


def reshard(model: nn.Module) -> None:
    """After a forward without a backward, FSDP2 leaves whole copies in place of some shards."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def stored_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and persistent buffers: the keys of `state_dict()`, without its hooks and copies."""
    return {
        f"{path}.{name}" if path else name: tensor
        for path, module in model.named_modules(remove_duplicate=False)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
    }


def plain_names(names: Iterable[str]) -> dict[str, str]:
    """Each name without what compile, DDP and activation checkpointing add to it."""
    plain = {name: ".".join(part for part in name.split(".") if part not in _WRAPPERS) for name in names}
    if all(name.startswith(_DDP) for name in plain.values()):
        return {name: stripped.removeprefix(_DDP) for name, stripped in plain.items()}
    return plain


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any wrappers at the root."""
    children = dict(model.named_children())
    if len(children) == 1 and children.keys() <= {*_WRAPPERS, _DDP.rstrip(".")}:
        return unwrap(*children.values())
    return model


def materialise(model: nn.Module, on: torch.device) -> None:
    """Give memory to what is on the meta device. Unlike `to_empty`, this keeps ties and all other tensors."""
    slots = [(module, name, id(p)) for module in model.modules() for name, p in module._parameters.items()]
    model._apply(lambda t: torch.empty_like(t, device=on) if t.is_meta else t)
    first: dict[int, nn.Parameter | None] = {}
    for module, name, before in slots:
        module._parameters[name] = first.setdefault(before, module._parameters[name])


def derived_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that no file holds."""
    stored = stored_tensors(model)
    return {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name not in stored}
