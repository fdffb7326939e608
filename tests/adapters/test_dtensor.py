from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from shardwise import LayoutError
from shardwise.weights.adapters.describe import describe
from tests.support.processes import run_ranks


def assert_described(tensor, full, replicas=1):
    description = describe({"w": tensor})
    covered = torch.zeros(full.shape)
    for piece, view in zip(description.pieces, description.views, strict=True):
        assert torch.equal(view, full[piece.box.slices]), (tensor.placements, full.shape)
        covered[piece.box.slices] += 1
    dist.all_reduce(covered)
    assert (covered == replicas).all(), (tensor.placements, full.shape)


def every_placement(mesh_shape):
    mesh = init_device_mesh("cpu", mesh_shape)
    choices = [Replicate(), Shard(0), Shard(1), _StridedShard(0, split_factor=2), _StridedShard(1, split_factor=3)]
    for placements, shape in product(product(choices, repeat=mesh.ndim), [(2, 1), (5, 7), (8, 12)]):
        full = torch.arange(float(shape[0] * shape[1])).view(shape)
        tensor = distribute_tensor(full, mesh, placements, src_data_rank=None)
        assert_described(tensor, full, 2 ** sum(placement.is_replicate() for placement in placements))
    for length, placements in (
        (2, [Shard(0)] * mesh.ndim),
        (5, [_StridedShard(0, split_factor=2), Replicate()][: mesh.ndim]),
    ):
        tensor = distribute_tensor(torch.arange(float(length)), mesh, placements, src_data_rank=None)
        assert_described(tensor, tensor.full_tensor(), 2 ** placements.count(Replicate()))
    with pytest.raises(LayoutError, match="redistribute"):
        describe({"w": DTensor.from_local(torch.ones(2), mesh, [Partial()] * mesh.ndim)})


@pytest.mark.parametrize(("ranks", "mesh_shape"), [(2, (2,)), (4, (2, 2))])
def test_boxes_agree_with_the_full_tensor(ranks, mesh_shape):
    run_ranks(ranks, every_placement, mesh_shape)


def fsdp_over_tensor_parallel():
    mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("data", "tensor"))
    for rows in (12, 13, 7):
        torch.manual_seed(0)
        layer = nn.Linear(3, rows, bias=False)
        full = layer.weight.detach().clone()
        fully_shard(parallelize_module(layer, mesh["tensor"], ColwiseParallel()), mesh=mesh["data"])
        assert_described(layer.weight, full)


def test_fsdp_over_tensor_parallel_with_uneven_rows():
    run_ranks(6, fsdp_over_tensor_parallel)
