"""The trainer's ranks, in the groups that work together."""

from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardwise.rl.trainer.settings import TrainerSettings
from shardwise.weights import device


class Meshes(NamedTuple):
    dense: DeviceMesh  # replica, shard, tp: for every parameter that `experts` is not for
    experts: DeviceMesh | None  # replica, shard, ep: with `trainer.ep`
    row: dist.ProcessGroup | None  # the ranks that share a packed row: with `trainer.cp`


def build_meshes(settings: TrainerSettings) -> Meshes:
    """Every rank calls this, for the same models in the same order."""
    kind = device.current().type
    dense = init_device_mesh(kind, settings.mesh_shape, mesh_dim_names=("replica", "shard", "tp"))
    experts = row = None
    if settings.ep > 1:
        experts = init_device_mesh(kind, settings.expert_mesh_shape, mesh_dim_names=("replica", "shard", "ep"))
    if settings.cp > 1:
        row = init_device_mesh(kind, settings.row_mesh_shape, mesh_dim_names=("share", "cp", "tp")).get_group("cp")
    return Meshes(dense, experts, row)


def data_parallel(mesh: DeviceMesh) -> DeviceMesh:
    """The ranks over which FSDP2 shards what each of them would otherwise hold, and adds up its gradient."""
    return mesh["replica", "shard"] if mesh["replica"].size() > 1 else mesh["shard"]
