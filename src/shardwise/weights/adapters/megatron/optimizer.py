"""A Megatron model's optimizer state, in the form that `adapters.optimizer` gives that of a transformers model."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from shardwise.errors import InputError, LayoutError, listed
from shardwise.weights import device
from shardwise.weights.adapters.megatron import training
from shardwise.weights.adapters.megatron.model import MegatronModel, is_second_copy
from shardwise.weights.adapters.megatron.training import Member
from shardwise.weights.adapters.optimizer import (
    IMPLEMENTATION,
    PREFIX,
    Flattened,
    check_kind,
    check_saved,
    record_of,
    saved_settings,
    scalar_device,
)
from shardwise.weights.adapters.shard import Shard

_SCALER, _LAYOUT = PREFIX + "megatron/loss_scaler", PREFIX + "megatron/parallel_sizes"
_MOMENTS = ("exp_avg", "exp_avg_sq")
# What Megatron keeps in a group for the layout and the offload. The step count is saved with each parameter.
_NOT_SETTINGS = IMPLEMENTATION | {
    *("is_expert_parallel", "default_config", "step"),
    *("offload_fraction", "cpu_optimizer_cls", "gpu_optimizer_cls", "param_update_in_fp32"),
    *("pin_cpu_grads", "pin_cpu_params", "overlap_cpu_optimizer_d2h_h2d"),
}

log = logging.getLogger(__name__)


class MegatronOptimizerState:
    """For Megatron's own optimizers, and for torch's over a Megatron model. The masters are the model's weights."""

    def __init__(self, optimizer: Any, model: MegatronModel) -> None:
        _check_supported(optimizer)
        self._model, self._maps = model, model.parameter_maps()
        self._links, self._groups = training.links(optimizer), training.groups(optimizer)
        self._members = training.members(optimizer)
        if any(member.parameter not in self._maps for member in self._members):
            raise InputError("the optimizer has parameters that are not the MegatronModel's; give it every stage")
        self._shapes = {name: list(tensor.shape) for name, tensor in model.counterpart.state_dict().items()}
        self.masters: dict[str, torch.Tensor] = {}  # all have a place in the model

    def flatten(self) -> Flattened:
        tensors: dict[str, Any] = defaultdict(list)
        values: dict[str, Any] = {PREFIX + "other": {}, _LAYOUT: self._model.parallel_sizes}
        if scalers := self._scalers():
            values[_SCALER] = scalers[0].state_dict()
        for member, updated_in in zip(self._members, _updated_in(self._members), strict=True):
            if is_second_copy(member.parameter):
                continue
            mapped, entries = self._maps[member.parameter], _entries(member, updated_in)
            settings = self._groups[member.group]
            values[f"{PREFIX}group/{member.group}"] = {k: v for k, v in settings.items() if k not in _NOT_SETTINGS}
            for name in mapped.names:
                values[f"{PREFIX}parameter/{name}"] = record_of(member.group, entries, self._shapes[name])
            for entry, value in entries.items():
                if not isinstance(value, torch.Tensor):
                    continue
                if not value.ndim:
                    tensors |= {f"{PREFIX}{entry}/{name}": value.clone() for name in mapped.names}
                elif value.shape == member.master.shape:
                    self._add_shards(tensors, entry, member, value)
                else:
                    raise InputError(f"cannot save {entry} of {mapped.key}: it does not have a value for each element")
        return Flattened(tensors, values)

    def has_layout_of(self, saved: Mapping[str, Any]) -> bool:
        """Tensor-parallel ranks must draw the same random numbers, so theirs suit no other layout."""
        return bool(saved.get(_LAYOUT) == self._model.parallel_sizes)

    def targets(self, saved: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Tensors to fill, and what `adopt` then takes. The optimizer is not changed yet."""
        names: list[list[str]] = [[] for _ in self._groups]
        for member in self._members:
            names[member.group] += self._maps[member.parameter].names
        check_saved(saved, [name for each in names for name in each])
        settings = [_settings(saved, number, names[number], group) for number, group in enumerate(self._groups)]
        tensors: dict[str, Any] = defaultdict(list)
        states = []
        for member, updated_in in zip(self._members, _updated_in(self._members), strict=True):
            name = self._maps[member.parameter].names[0]
            record = saved[f"{PREFIX}parameter/{name}"]
            self._check_kind(member, record, settings[member.group])
            entries = dict(record["values"])
            for entry, (shape, dtype_name) in record["tensors"].items():
                dtype = device.dtype_named(dtype_name)
                if not shape:
                    scalar = torch.empty((), dtype=dtype, device=scalar_device(member.master, updated_in))
                    entries[entry] = tensors.setdefault(f"{PREFIX}{entry}/{name}", scalar)
                elif shape == self._shapes[name]:
                    entries[entry] = _moment_to_fill(member, entry, dtype)
                    self._add_shards(tensors, entry, member, entries[entry])
                else:
                    raise LayoutError(f"the checkpoint's {entry} of {name} does not have a value for each element")
            states.append(entries)
        return tensors, {"states": states, "settings": settings, "scaler": saved.get(_SCALER)}

    def adopt(self, restored: dict[str, Any]) -> None:
        """In place: Megatron's `load_state_dict` would take a step with random gradients to allocate the moments."""
        for group, settings in zip(self._groups, restored["settings"], strict=True):
            group.update(settings)
            group.pop("step", None)  # the hybrid optimizer would hand this on to its sub-optimizers at every step
        counts: dict[int, tuple[dict[str, Any], set[int]]] = {}
        for member, group, entries in zip(self._members, _updated_in(self._members), restored["states"], strict=True):
            # Experts have one count in a checkpoint, and each needs its own.
            state = {k: v.clone() if isinstance(v, torch.Tensor) and not v.ndim else v for k, v in entries.items()}
            if _counts_by_group(member.optimizer):
                counts.setdefault(id(group), (group, set()))[1].add(int(state.pop("step", 0)))
                _set_count(group, max(counts[id(group)][1]), member)
            member.optimizer.state.pop(member.master, None)
            if state:
                member.optimizer.state[member.master] = state
        if any(len(steps) > 1 for _, steps in counts.values()):
            log.warning("the checkpoint's parameters have different step counts; FusedAdam goes on from the highest")
        for hybrid in filter(training.is_hybrid, map(training.inside, self._links)):
            hybrid._sync_sub_optimizers_state_to_hdo()
        if scaler_state := restored["scaler"]:
            for scaler in self._scalers():
                scaler.load_state_dict(scaler_state | {"scale": scaler_state["scale"].clone()})

    def _scalers(self) -> list[Any]:
        return [link.grad_scaler for link in self._links if getattr(link, "grad_scaler", None)]

    def _add_shards(self, tensors: dict[str, list[Shard]], entry: str, member: Member, values: torch.Tensor) -> None:
        for name, shard in self._maps[member.parameter].shards(values, member.start):
            tensors[f"{PREFIX}{entry}/{name}"].append(shard)

    def _check_kind(self, member: Member, record: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        """Adam's implementations have different settings but the same moments, so it is told by those."""
        if not _is_adam(member.optimizer):
            check_kind(member.optimizer.defaults.keys() & self._groups[member.group].keys(), settings)
        elif lacking := [each for each in _MOMENTS if record["tensors"] and each not in record["tensors"]]:
            raise LayoutError(f"the checkpoint is of another kind of optimizer: it has no {listed(lacking)}")


def _check_supported(optimizer: Any) -> None:
    kinds = {kind.__name__ for kind in type(optimizer).__mro__}
    if unknown := kinds & {"LayerWiseDistributedOptimizer", "FullyShardedOptimizer"}:
        raise InputError(f"the state of a {min(unknown)} is not mapped; that of Megatron's DistributedOptimizer is")
    for each in getattr(optimizer, "chained_optimizers", ()):
        _check_supported(each)
    config = getattr(optimizer, "config", None)
    if getattr(config, "use_precision_aware_optimizer", False) and not getattr(config, "optimizer_cpu_offload", False):
        raise InputError(
            "use_precision_aware_optimizer keeps masters and moments in forms that are not mapped; "
            "turn it off, or use it with optimizer_cpu_offload"
        )


def _settings(saved: Mapping[str, Any], number: int, names: list[str], group: Mapping[str, Any]) -> dict[str, Any]:
    """A group that is empty on this rank cannot be matched with a saved one. Loops still read its learning rate."""
    settings = saved_settings(saved, number, names, group)
    return {key: value for key, value in settings.items() if key not in _NOT_SETTINGS and (names or key == "lr")}


def _is_adam(optimizer: Any) -> bool:
    return isinstance(optimizer, torch.optim.Adam) or _counts_by_group(optimizer)


def _counts_by_group(optimizer: Any) -> bool:
    """The Adam of Transformer Engine and of Apex keeps its step count in each group; torch's with each parameter."""
    return any(kind.__name__ == "FusedAdam" for kind in type(optimizer).__mro__)


def _updated_in(members: list[Member]) -> list[dict[str, Any]]:
    """Each member's group in the optimizer that updates it. The hybrid one makes these anew at every step."""
    optimizers = dict.fromkeys(member.optimizer for member in members)
    groups = {master: group for each in optimizers for group in each.param_groups for master in group["params"]}
    return [groups[member.master] for member in members]


def _entries(member: Member, group: Mapping[str, Any]) -> dict[str, Any]:
    """Its state, as torch's optimizers have it."""
    entries = {entry: value for entry, value in member.state.items() if entry != "master_param"}
    if _counts_by_group(member.optimizer):
        entries["step"] = torch.tensor(float(group.get("step", 0)))
    if _is_adam(member.optimizer) and not group.get("amsgrad") and _MOMENTS[0] not in entries:  # before any step
        entries = {"step": torch.zeros(())} | {moment: torch.zeros_like(member.master) for moment in _MOMENTS}
    return entries


def _moment_to_fill(member: Member, entry: str, saved: torch.dtype) -> torch.Tensor:
    present = member.state.get(entry)
    if isinstance(present, torch.Tensor) and present.shape == member.master.shape:
        return present
    widened = saved.is_floating_point and member.master.dtype == torch.float32
    return torch.zeros_like(member.master, dtype=torch.float32 if widened else saved)  # zeros, for the padding


def _set_count(group: dict[str, Any], count: int, member: Member) -> None:
    in_a_graph = getattr(member.optimizer, "capturable", False)
    group["step"] = torch.tensor([count], dtype=torch.int32, device=member.master.device) if in_a_graph else count
