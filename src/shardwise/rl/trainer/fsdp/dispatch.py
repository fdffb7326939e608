"""Expert parallelism: each rank has some of a layer's experts, and tokens travel to them and back."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.functional import pad

from shardwise.errors import InputError
from shardwise.rl.model.build import language_model
from shardwise.rl.model.collectives import exchange, sum_gradient, sum_value
from shardwise.rl.trainer.fsdp.mesh import Meshes
from shardwise.weights.adapters import experts
from shardwise.weights.adapters.module import slots_of

_Experts = Callable[[Tensor, Tensor, Tensor], Tensor]  # takes tokens, the experts that each chose, and their weights


def choose(model: Any, ep: int) -> list[str]:
    """The paths of the modules that hold a layer's experts. Raises if there are some that cannot be split."""
    if ep == 1:
        return []
    inner, kind = language_model(model), model.config.model_type
    prefix = next(path for path, module in model.named_modules() if module is inner)
    paths = []
    for path, module in inner.named_modules(prefix=prefix):
        own = module.named_parameters(path, recurse=False)
        if not any(experts.is_stacked(name, parameter.shape) for name, parameter in own):
            continue
        count = getattr(module, "num_experts", None)
        by_expert = all(parameter.ndim > 1 and len(parameter) == count for parameter in module.parameters())
        if not (count and by_expert and len(inspect.signature(module.forward).parameters) == 3):
            raise InputError(f"trainer.ep: this {kind} model's experts work in a way of their own, and cannot be split")
        if count % ep:
            raise InputError(f"trainer.ep={ep} must divide the {count} experts in each layer of this {kind} model")
        paths.append(path)
    return paths


def shard_dim(shape: Sequence[int], ep: int, shards: int) -> int:
    """Along which FSDP2 cuts a rank's experts further. By whole ones, unless that would leave the shards uneven."""
    return 1 if shape[0] // ep % shards and not shape[1] % shards else 0


def split(module: Any, meshes: Meshes) -> None:
    """Leave a module with this rank's experts. It is called as before, and finds the others on their ranks."""
    assert meshes.experts
    mesh, tp_mesh = meshes.experts["ep"], meshes.dense["tp"]
    keep_own(module, mesh)
    own = partial(_through_own, module, module.forward)
    module.forward = partial(_through_all, own, module.num_experts, mesh.get_group())
    if tp_mesh.size() > 1:
        module.forward = partial(_each_token_once, module.forward, tp_mesh.get_group())


def keep_own(module: Any, mesh: DeviceMesh) -> None:
    """Deal the experts out to the ranks of the mesh, each with its adapters."""
    for slot in slots_of(module).values():
        shards = distribute_tensor(slot.parameter, mesh, [Shard(0)], src_data_rank=None)
        slot.module.register_parameter(slot.name, nn.Parameter(shards, slot.parameter.requires_grad))
    module.num_experts //= mesh.size()


def _through_all(
    own: _Experts, per_rank: int, group: dist.ProcessGroup, hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """A token travels once for each of its choices. The sizes of the messages are all that the host waits for."""
    ranks, choices = group.size(), chosen.flatten().long()
    leaving = choices.new_zeros(ranks * per_rank).index_add_(0, choices, torch.ones_like(choices))
    arriving = exchange(leaving, [per_rank] * ranks, [per_rank] * ranks, group)  # by sender, then by expert
    to_each, from_each = torch.stack([leaving, arriving]).view(2, ranks, per_rank).sum(2).tolist()

    order = choices.argsort(stable=True)
    tokens = exchange(hidden[order // chosen.shape[1]], to_each, from_each, group)
    token_weights = exchange(weights.flatten()[order], to_each, from_each, group)
    numbers = torch.arange(per_rank, device=hidden.device).repeat(ranks)
    numbers = numbers.repeat_interleave(arriving, output_size=len(tokens))
    outputs = exchange(own(tokens, numbers[:, None], token_weights[:, None]), from_each, to_each, group)

    by_choice = torch.empty_like(outputs).index_put_((order,), outputs)
    return torch.unflatten(by_choice, 0, chosen.shape).sum(1)


def _through_own(module: Any, forward: _Experts, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    with local_parameters(module):
        if len(tokens):
            return forward(tokens, chosen, weights)
        # A token of zeros stands in, so that this rank has gradients, and joins the others' backward collectives.
        return forward(*(pad(each, (0, 0, 0, 1)) for each in (tokens, chosen, weights)))[:0]


def _each_token_once(
    through_all: _Experts, group: dist.ProcessGroup, hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """Tensor-parallel ranks have the same tokens, so each sends a part of them."""
    start, stop = (len(hidden) * at // group.size() for at in (group.rank(), group.rank() + 1))
    hidden, weights = sum_gradient(hidden, group), sum_gradient(weights, group)
    outputs = through_all(hidden[start:stop], chosen[start:stop], weights[start:stop])
    return sum_value(pad(outputs, (0, 0, start, len(hidden) - stop)), group)


@contextmanager
def local_parameters(module: nn.Module) -> Iterator[None]:
    """The module's code sees plain tensors, with only this rank's experts."""
    slots = slots_of(module).values()
    for slot in slots:
        vars(slot.module)[slot.name] = slot.parameter.to_local()
    try:
        yield
    finally:
        for slot in slots:
            del vars(slot.module)[slot.name]
