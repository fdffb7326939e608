"""What Megatron's DDP and optimizers keep for a model's parameters, and which flat range of each is this rank's."""

import gc
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch

from shardwise.errors import InputError

_DDP = "megatron.core.distributed.distributed_data_parallel.DistributedDataParallel"
_OPTIMIZER = "megatron.core.optimizer.optimizer.MegatronOptimizer"
_HYBRID = "megatron.core.optimizer.cpu_offloading.hybrid_optimizer.HybridDeviceOptimizer"


class Member(NamedTuple):
    """The flat range of a parameter that this rank updates. Without the distributed optimizer it is all of it."""

    parameter: torch.Tensor
    start: int
    master: torch.Tensor  # what the update is applied to; in fp32, the parameter's own memory
    copies: list[torch.Tensor]  # of the range, in other memory than the parameter's, the master among them
    optimizer: Any  # the `torch.optim` one that updates it; under the hybrid optimizer, that of its device
    group: int  # its position in `groups`

    @property
    def state(self) -> dict[str, Any]:
        """Its moments, which exist from the first step on."""
        state: dict[str, Any] = self.optimizer.state.get(self.master, {})
        return state


def is_ddp(value: object) -> bool:
    return isinstance(value, _classes(_DDP))


def is_hybrid(value: object) -> bool:
    return isinstance(value, _classes(_HYBRID))


def is_megatron_optimizer(value: object) -> bool:
    return isinstance(value, _classes(_OPTIMIZER, _HYBRID))


def living_ddps() -> list[Any]:
    return _living(_classes(_DDP))


def living_optimizers() -> list[Any]:
    """A model has no reference to its optimizers, and yet their masters would overwrite what it is given."""
    return [each for each in _living(_classes(_OPTIMIZER, _HYBRID)) if not hasattr(each, "chained_optimizers")]


def links(optimizer: Any) -> list[Any]:
    """The optimizers of a chain, without those that have nothing to train."""
    if hasattr(optimizer, "chained_optimizers"):
        return [link for each in optimizer.chained_optimizers for link in links(each)]
    return [] if getattr(optimizer, "is_stub_optimizer", False) else [optimizer]


def inside(link: Any) -> Any:
    """The `torch.optim` optimizer that one of Megatron's wraps."""
    return link.optimizer if isinstance(link, _classes(_OPTIMIZER)) else link


def groups(optimizer: Any) -> list[dict[str, Any]]:
    """Its parameter groups. Megatron gives every rank the same ones, though some may be empty."""
    return [group for link in links(optimizer) for group in inside(link).param_groups]


def members(optimizer: Any) -> list[Member]:
    """For one of Megatron's optimizers, or of torch's."""
    origins = {held: origin for link in links(optimizer) for held, origin in _origins(link)}
    updates = {held: update for link in links(optimizer) for held, update in _updates(inside(link))}
    found = []
    for number, group in enumerate(groups(optimizer)):
        for held in group["params"]:
            (parameter, start), (master, updater) = origins.get(held, (held, 0)), updates[held]
            copies = [each for each in dict.fromkeys([held, master]) if not _share_memory(each, parameter)]
            found.append(Member(parameter, start, master, copies, updater, number))
    return found


def own_ranges(ddps: Iterable[Any]) -> dict[torch.Tensor, slice]:
    """For each parameter of a distributed optimizer, the flat range that this rank updates. It may be empty.

    Only this is sure to be current after a step: `overlap_param_gather` leaves the rest to the next forward pass.
    """
    ranges: dict[torch.Tensor, slice] = {}
    for ddp in ddps:
        for group in _bucket_groups(ddp):
            for bucket in group.buckets:
                if bucket.param_data is not None:
                    ranges |= _own_ranges_in(bucket, group)
                elif ddp.use_forward_hook:
                    raise InputError(
                        "with overlap_param_gather and a layer-wise optimizer, the parameters are a mix of two steps "
                        "until the next forward pass; turn overlap_param_gather off"
                    )
    return ranges


def finish_gathering(ddps: Iterable[Any]) -> None:
    """Wait for the all-gathers of parameters that are under way. It starts none."""
    for group in chain.from_iterable(map(_bucket_groups, ddps)):
        if group.param_gather_handle is not None:
            group.param_gather_handle.wait()


def _bucket_groups(ddp: Any) -> list[Any]:
    return [*ddp.bucket_groups, *ddp.expert_parallel_bucket_groups]


def _own_ranges_in(bucket: Any, group: Any) -> dict[torch.Tensor, slice]:
    """The ranks share a bucket out evenly, wherever its parameters begin and end."""
    size = len(bucket.param_data) // group.intra_distributed_optimizer_instance_size
    start = bucket.param_data.storage_offset() + group.intra_distributed_optimizer_instance_rank * size
    return {
        each: slice(max(0, start - each.storage_offset()), max(0, start + size - each.storage_offset()))
        for each in bucket.params
        if _share_memory(each, bucket.param_data)  # else another DDP has taken it over
    }


def _origins(link: Any) -> Iterator[tuple[torch.Tensor, tuple[torch.Tensor, int]]]:
    """For each tensor that may stand in for a parameter in the groups: that parameter, and where in it it starts."""

    def pairs(parameters: str, stand_ins: str) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return zip(chain(*getattr(link, parameters, ())), chain(*getattr(link, stand_ins, ())), strict=True)

    for parameter, master in pairs("float16_groups", "fp32_from_float16_groups"):
        yield master, (parameter, 0)
    for parameter, shard in chain(
        pairs("model_fp32_groups", "shard_fp32_groups"),
        pairs("model_float16_groups", "shard_float16_groups"),
        pairs("model_float16_groups", "shard_fp32_from_float16_groups"),
    ):
        yield shard, (parameter, link._get_model_param_range_map(parameter)["param"].start)


def _updates(optimizer: Any) -> Iterator[tuple[torch.Tensor, tuple[torch.Tensor, Any]]]:
    """For each tensor of its groups: the tensor that is really updated, and the optimizer that does it."""
    masters = optimizer.param_to_inner_param if is_hybrid(optimizer) else {}
    updaters = {
        master: each
        for each in (optimizer.sub_optimizers if is_hybrid(optimizer) else ())
        for group in each.param_groups
        for master in group["params"]
    }
    for group in optimizer.param_groups:
        for held in group["params"]:
            master = masters.get(held, held)
            yield held, (master, updaters.get(master, optimizer))


def _share_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(one.untyped_storage()._cdata == other.untyped_storage()._cdata)


def _classes(*paths: str) -> tuple[type[Any], ...]:
    """Those whose modules have been imported. The others can have no instances."""
    places = [path.rpartition(".") for path in paths]
    return tuple(getattr(sys.modules[module], name) for module, _, name in places if module in sys.modules)


def _living(classes: tuple[type, ...]) -> list[Any]:
    """Their instances, each of which the garbage collector knows to refer to its class."""
    kinds = list(classes)
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds] if kinds else []
