"""What goes into a checkpoint, and which rank writes each piece of it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec
import torch
import xxhash
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwise.errors import InputError
from shardwise.weights.adapters import huggingface
from shardwise.weights.adapters.describe import Description, counterpart, describe
from shardwise.weights.adapters.megatron import MegatronModel
from shardwise.weights.adapters.megatron.optimizer import MegatronOptimizerState
from shardwise.weights.adapters.megatron.training import is_megatron_optimizer
from shardwise.weights.adapters.optimizer import OptimizerState
from shardwise.weights.adapters.shard import State
from shardwise.weights.checkpoint import rng, values
from shardwise.weights.layout import Piece
from shardwise.weights.transport.host import host_array

SCHEDULER, EXTRA, HUGGING_FACE = "scheduler", "extra", "huggingface"
_SPREAD_FROM_BYTES = 1 << 20  # smaller replicas come from the lowest rank, as DDP's buffers do


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class Contents(NamedTuple):
    tensors: Description
    values: dict[str, Any]  # encoded
    master_digests: dict[str, int]


def optimizer_state(optimizer: Optimizer, model: nn.Module | None) -> OptimizerState | MegatronOptimizerState:
    if isinstance(model, MegatronModel):
        return MegatronOptimizerState(optimizer, model)
    if is_megatron_optimizer(optimizer):
        raise InputError(
            f"a {type(optimizer).__name__} needs model=shardwise.MegatronModel(...), which says what its ranks hold"
        )
    return OptimizerState(optimizer, model)


def describe_all(
    model: nn.Module | None, optimizer: Optimizer | None, *states: State | None, to_fill: bool = False
) -> Description:
    """The model's weights, which its optimizer may hold more exactly, and the other states."""
    whole = Description()
    if model is not None:
        whole.extend(describe(model, to_fill=to_fill, optimizer=optimizer))
    for state in states:
        if state is not None:
            whole.extend(describe(state, to_fill=to_fill))
    whole.check_in_memory()
    return whole


def collect(
    model: nn.Module | None,
    optimizer: Optimizer | None,
    scheduler: Stateful | None,
    state: State | None,
    extra: Mapping[str, Any] | None,
    rank: int,
) -> Contents:
    if model is None and optimizer is None and state is None:
        raise InputError("there is nothing to save: pass model=, optimizer= or state=")
    plain: dict[str, Any] = {EXTRA: dict(extra or {})}
    of_optimizer: dict[str, Any] = {}
    digests = {}
    if optimizer is not None:
        adapter = optimizer_state(optimizer, model)
        of_optimizer, settings = adapter.flatten()
        of_optimizer |= rng.capture(rank)
        plain |= settings
        digests = {name: _digest(each) for name, each in adapter.masters.items() if not isinstance(each, DTensor)}
    if scheduler is not None:
        plain[SCHEDULER] = scheduler.state_dict()
    if model is not None and (in_transformers := counterpart(model)) is not None:
        plain[HUGGING_FACE] = huggingface.export_facts(in_transformers)
    encoded = {key: values.encode(value, key) for key, value in plain.items()}
    return Contents(describe_all(model, optimizer, state, of_optimizer), encoded, digests)


def check_masters(digests_by_rank: Sequence[Mapping[str, int]]) -> None:
    """A plain tensor is taken for a replica, so ranks that keep different ones would lose all but one."""
    seen: dict[str, int] = {}
    for digests in digests_by_rank:
        for name, digest in digests.items():
            if seen.setdefault(name, digest) != digest:
                raise InputError(
                    f"{name} is not a parameter of the model, and differs between ranks; "
                    "pass such shards through state=, with shardwise.flat_shards"
                )


def claim(piece: Piece) -> tuple[int, int]:
    """What ranks compare to find their replicas: a hash of the piece, and its size."""
    return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(piece)), piece.nbytes


def writers(claims_by_rank: Sequence[Sequence[tuple[int, int]]]) -> list[list[int]]:
    """For each rank, the positions of the pieces that it writes. Of replicas, the least busy holder does."""
    holders: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    for holder, claims in enumerate(claims_by_rank):
        for position, each in enumerate(claims):
            holders[each][holder] = position
    load: Counter[int] = Counter()
    written: list[list[int]] = [[] for _ in claims_by_rank]
    for (_, nbytes), positions in sorted(holders.items(), key=lambda item: (len(item[1]), -item[0][1])):
        writer = min(positions, key=load.__getitem__) if nbytes >= _SPREAD_FROM_BYTES else min(positions)
        load[writer] += nbytes
        written[writer].append(positions[writer])
    return list(map(sorted, written))


def _digest(tensor: torch.Tensor) -> int:
    on_host = tensor.detach().cpu().contiguous().view(-1)
    return xxhash.xxh3_64_intdigest(host_array(on_host).data) if on_host.numel() else 0
