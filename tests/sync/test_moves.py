"""Every way of giving a tensor other memory is noticed, also in a state so large that its words are read."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from shardwise.weights.adapters import places
from tests.support.processes import run_ranks

MOVES = {
    "data": lambda tensor: setattr(tensor, "data", tensor.clone()),
    "set_": lambda tensor: tensor.set_(torch.zeros(4)),
    "offset": lambda tensor: tensor.set_(tensor.untyped_storage(), 1, (4,)),
    "resize": lambda tensor: tensor.untyped_storage().resize_(1 << 20),
    "free": lambda tensor: tensor.untyped_storage().resize_(0),
    "share": lambda tensor: tensor.share_memory_(),
    "swap": lambda tensor: torch.utils.swap_tensors(tensor, torch.zeros(4)),
}


def tensors(count):
    return [torch.empty(0), *(torch.empty(0).set_(torch.zeros(8).untyped_storage(), 2, (4,)) for _ in range(count))]


@pytest.mark.parametrize("count", [3, places.MANY])
@pytest.mark.parametrize("move", MOVES)
def test_a_move_is_noticed(move, count):
    state = tensors(count)
    for position in (1, count // 2 + 1, count):
        found = places.Places(state)
        state[position].add_(1)
        assert found.unchanged()
        MOVES[move](state[position])
        assert not found.unchanged()


def move_local_tensors():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    state = [torch.zeros(3), *(DTensor.from_local(torch.zeros(4), mesh, [Shard(0)]) for _ in range(places.MANY))]
    moves = [
        lambda: setattr(state[5], "_local_tensor", torch.zeros(4)),  # as FSDP2 does when it pads a shard
        lambda: MOVES["resize"](state[6]._local_tensor),
        lambda: MOVES["data"](state[0]),
    ]
    for move in moves:
        found = places.Places(state)
        with mock.patch.object(places, "_address", side_effect=AssertionError):
            assert found.unchanged()
            move()
            assert not found.unchanged()


def test_a_large_state_of_dtensors_is_checked_with_no_call_for_each():
    run_ranks(1, move_local_tensors)
