"""Save and restore 1.6 GB of weights and AdamW moments on two ranks, beside torch.distributed.checkpoint."""

import os
import shutil
import statistics
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from base import span
from sync_states import SHAPES, cut_dim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, zeros

import shardwise

ROUNDS = 5


def make_states(kinds: tuple[str, ...] = ("model", "m", "v")) -> tuple[dict, dict]:
    """A model's tensors for each kind, as FSDP2 holds them, and empty ones as tensor parallelism does."""
    mesh = init_device_mesh("cpu", (2,))
    shapes = {f"{kind}.{name}": shape for kind in kinds for name, shape in SHAPES["dense"].items()}
    saved = {name: zeros(shape, device_mesh=mesh, placements=[Shard(0)]) for name, shape in shapes.items()}
    for tensor in saved.values():
        tensor.to_local().random_(1 << 20)
    cuts = {
        name: Replicate() if (dim := cut_dim(name, shape)) is None else Shard(dim) for name, shape in shapes.items()
    }
    resharded = {name: zeros(shape, device_mesh=mesh, placements=[cuts[name]]) for name, shape in shapes.items()}
    return saved, resharded


def check_and_clear(saved: dict, resharded: dict) -> None:
    name = "model.layers.29.down"
    assert torch.equal(resharded[name].full_tensor(), saved[name].full_tensor())
    resharded[name].zero_()


def measure(folder: Path) -> dict[str, float]:
    warnings.simplefilter("ignore")
    rank, (saved, resharded) = dist.get_rank(), make_states()
    flat = torch.ones(sum(each.to_local().numel() for each in saved.values()))

    def plain_write() -> None:
        with (folder / f"plain-{rank}").open("wb", buffering=0) as file:
            file.write(flat.numpy().data)
            os.fsync(file.fileno())

    def torch_save(threads: int) -> None:
        writer = dcp.FileSystemWriter(folder / f"torch-{threads}", sync_files=True, thread_count=threads)
        dcp.save(saved, storage_writer=writer)

    times: dict[str, list[float]] = {}

    def timed(name: str, action) -> None:
        times.setdefault(name, []).append(span(action))

    for _ in range(ROUNDS + 1):
        timed("plain write", plain_write)
        timed("save", lambda: shardwise.save(folder / "ours", state=saved))
        for threads in (1, 2):
            timed(f"torch save {threads}", lambda threads=threads: torch_save(threads))
        for name in ("restore", "restore", "torch restore", "torch restore"):  # the first of each warms the cache
            times.setdefault(name, [])[len(times["save"]) - 1 :] = []
            if name == "restore":
                timed(name, lambda: shardwise.restore(folder / "ours", state=resharded))
            else:
                timed(name, lambda: dcp.load(resharded, checkpoint_id=folder / "torch-1"))
            check_and_clear(saved, resharded)
        clear(folder)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def measure_stall(folder: Path) -> dict[str, float]:
    saved, _ = make_states()
    flat = [torch.ones(sum(each.to_local().numel() for each in saved.values())) for _ in range(2)]
    pending, copies, stalls = [], [], []
    for _ in range(ROUNDS + 1):
        copies.append(span(lambda: flat[0].copy_(flat[1])))
        stalls.append(span(lambda: pending.append(shardwise.save(folder / "ours", state=saved, background=True))))
        pending.pop().wait()
        clear(folder)
    return {"one copy": statistics.median(copies[1:]), "stall": statistics.median(stalls[1:])}


def clear(folder: Path) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
        folder.mkdir()
        os.sync()
    dist.barrier()
