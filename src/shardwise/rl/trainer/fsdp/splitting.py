"""Tensor parallelism: attention by heads and MLPs by features, as the model's own plan says, and experts by number."""

from collections import defaultdict
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from shardwise.errors import InputError
from shardwise.rl.model.build import language_model
from shardwise.rl.model.collectives import sum_gradient, sum_value
from shardwise.rl.model.lora import parts_to_split
from shardwise.rl.trainer.fsdp import dispatch
from shardwise.weights.adapters import experts

_COLUMNS, _ROWS, _PER_HEAD = "colwise", "rowwise", "replicated_with_grad_allreduce"


class Splits(NamedTuple):
    """All by the paths of modules."""

    linear: dict[str, str]
    experts: list[str]
    per_head: list[str]  # whole on every rank, but each sees only its own heads, so their gradients must be summed
    whole: list[str]  # that could not be split

    def dims(self, model: Any) -> dict[str, int]:
        """For each parameter that is split, along which dimension."""
        found = {f"{path}.weight": int(style == _ROWS) for path, style in self.linear.items()}
        for path in (*self.experts, *(path for path, style in self.linear.items() if style == _COLUMNS)):
            found |= {name: 0 for name, _ in model.get_submodule(path).named_parameters(path)}
        return found


def choose(model: Any, tp: int) -> Splits:
    splits = Splits({}, [], [], [])
    if tp == 1:
        return splits
    inner = language_model(model)
    prefix = next(path for path, module in model.named_modules() if module is inner)
    plan, config = inner.config.base_model_tp_plan or {}, inner.config
    parents: dict[str, dict[str, str]] = defaultdict(dict)
    for path, module in inner.named_modules(prefix=prefix):
        own = dict(module.named_parameters(path, recurse=False))
        if any(experts.is_stacked(name, parameter.shape) for name, parameter in own.items()):
            (splits.whole if module.num_experts % tp else splits.experts).append(path)
        elif style := next((plan[each] for each in plan if fnmatchcase(path, f"{prefix}.{each}")), None):
            parents[path.rpartition(".")[0]][path] = style
    for parent, styles in parents.items():
        module = model.get_submodule(parent)
        counts = [model.get_submodule(path).weight.shape[0] for path, style in styles.items() if style == _COLUMNS]
        if hasattr(module, "is_causal"):
            counts += [config.num_attention_heads, getattr(config, "num_key_value_heads", None) or tp]
        inside = tuple(f"{path}." for path in styles)
        if (
            {_COLUMNS, _ROWS} <= set(styles.values()) <= {_COLUMNS, _ROWS, _PER_HEAD}
            and all(name.startswith(inside) for name, _ in module.named_parameters(parent))
            and not any(count % tp for count in counts)
        ):
            for path, style in styles.items():
                if style == _PER_HEAD:
                    splits.per_head.append(path)
                else:
                    parts = parts_to_split(path, model.get_submodule(path), by_outputs=style == _COLUMNS)
                    splits.linear.update(dict.fromkeys(parts, style))
        else:
            splits.whole.append(parent)
    if not (splits.linear or splits.experts):
        raise InputError(f"trainer.tp: no layer of this {model.config.model_type} model can be split {tp} ways")
    return splits


def split(model: Any, splits: Splits, mesh: DeviceMesh) -> None:
    for path, style in splits.linear.items():
        way = ColwiseParallel() if style == _COLUMNS else RowwiseParallel()
        parallelize_module(model.get_submodule(path), mesh, way, src_data_rank=None)
    for path in splits.experts:
        module = model.get_submodule(path)
        dispatch.keep_own(module, mesh)
        module.forward = partial(_through_own_experts, module, module.forward, mesh)


def _through_own_experts(
    module: Any, forward: Callable[..., Tensor], mesh: DeviceMesh, hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    hidden, weights = (sum_gradient(each, mesh.get_group()) for each in (hidden, weights))
    chosen = chosen - mesh.get_local_rank() * module.num_experts
    ours = (chosen >= 0) & (chosen < module.num_experts)
    weights, chosen, computed = weights * ours, chosen * ours, ours.clone()
    computed[0, 0] = True  # perhaps at no weight, so that a rank whose experts nobody chose still has gradients
    token, slot = computed.nonzero(as_tuple=True)
    with dispatch.local_parameters(module):
        outputs = forward(hidden[token], chosen[token, slot, None], weights[token, slot, None])
    return sum_value(torch.zeros_like(hidden).index_add(0, token, outputs), mesh.get_group())
