"""Two trainer ranks to two generator ranks on one host: our modes, the limit, and the peers."""

import gc
import itertools
import shutil
import socket
import statistics
import tempfile
import time
import warnings
from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from base import medians, span
from sync_states import SHAPES, check_and_clear, generator_state, trainer_state, wanted_views
from torch.distributed.device_mesh import init_device_mesh

import shardwise
from tests.support.processes import free_address

BUCKET_ELEMENTS = 8 << 20


def shared(make):
    """What rank 0 makes, on every rank."""
    box = [make() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(box)
    return box[0]


class Rank:
    """Ranks 0 and 1 train; 2 and 3 generate. Each method is a context that gives the action to time."""

    def __init__(self, kind: str) -> None:
        self.kind, self.shapes = kind, SHAPES[kind]
        self.trains, self.index = dist.get_rank() < 2, dist.get_rank() % 2
        self.mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("side", "rank"))["rank"]
        self.receivers = dist.new_group([0, 2, 3])
        self.state, self.local = (trainer_state if self.trains else generator_state)(kind, self.mesh)
        self.half = sum(torch.Size(shape).numel() for shape in self.shapes.values()) // 2
        self.flat = [] if self.trains else [torch.ones(self.half, dtype=torch.bfloat16) for _ in range(2)]
        self.pushes = []

    def one_copy(self) -> None:
        if not self.trains:
            self.flat[0].copy_(self.flat[1])

    def halves_in(self, flat: torch.Tensor, names) -> dict[str, torch.Tensor]:
        sizes = [(self.shapes[name][0] // 2, *self.shapes[name][1:]) for name in names]
        parts = flat.split([torch.Size(size).numel() for size in sizes])
        return {name: part.view(size) for name, part, size in zip(names, parts, sizes, strict=True)}

    def cut_as_the_trainer(self):
        """A generator state for which every read is contiguous, as all of the bare socket's are."""
        halves = {} if self.trains else self.halves_in(self.flat[0], self.shapes)
        corners = {name: (self.index * len(half), *[0] * (half.ndim - 1)) for name, half in halves.items()}
        return {name: shardwise.Shard(half, self.shapes[name], corners[name]) for name, half in halves.items()}

    def slicing(self, buffers, names):
        """For a generator rank, the lists that copy its boxes out of both trainers' buffers."""
        halves = [self.halves_in(buffer, names) for buffer in buffers]
        pairs = [
            pair
            for name in names
            for pair in wanted_views(name, self.shapes[name], self.local[name], [h[name] for h in halves], self.index)
        ]
        return tuple(map(list, zip(*pairs, strict=True)))

    @contextmanager
    def ours(self, mode: str, transport: str = "shm", wanted=None):
        address, versions = shared(free_address), itertools.count(1)
        if not self.trains:
            with shardwise.Subscriber(wanted or self.state, address, transport=transport) as subscriber:
                yield lambda: subscriber.pull(next(versions))
            return
        with shardwise.Publisher(self.state, address, mode=mode, rank=self.index, world_size=2) as publisher:

            def sync() -> None:
                publisher.push(version := next(versions))
                publisher.wait(version, readers=2)
                publisher.reclaim()

            yield sync
            if transport == "shm" and mode == "direct":
                for _ in range(15):
                    dist.barrier(self.mesh.get_group())
                    started = time.perf_counter()
                    publisher.push(next(versions))
                    self.pushes.append(time.perf_counter() - started)
                    publisher.reclaim()

    @contextmanager
    def no_protocol(self, mode: str):
        """Cached views over shared memory and `_foreach_copy_`; a barrier stands between the two copies."""
        with self.folder() as folder:
            buffers = [torch.from_file(f"{folder}/{r}", True, self.half, dtype=torch.bfloat16) for r in (0, 1)]
            if self.trains:
                lists = list(self.halves_in(buffers[self.index], self.shapes).values()), list(self.local.values())
                torch._foreach_copy_(*lists)
            else:
                lists = self.slicing(buffers, self.shapes)

            def sync() -> None:
                if mode == "staged":
                    if self.trains:
                        torch._foreach_copy_(*lists)
                    dist.barrier()
                if not self.trains:
                    torch._foreach_copy_(*lists)

            yield sync

    @contextmanager
    def gather_and_broadcast(self):
        """In buckets, through buffers and views that are made once."""
        buckets, used = [[]], 0
        for name, shape in self.shapes.items():
            if used >= BUCKET_ELEMENTS:
                buckets, used = [*buckets, []], 0
            buckets[-1].append(name)
            used += torch.Size(shape).numel()
        sizes = [sum(torch.Size(self.shapes[name]).numel() for name in names) for names in buckets]
        buffer, steps = torch.zeros(max(sizes), dtype=torch.bfloat16), []
        for names, size in zip(buckets, sizes, strict=True):
            halves = buffer[:size].chunk(2)
            if self.trains:
                lists = list(self.halves_in(halves[self.index], names).values()), [self.local[n] for n in names]
            else:
                lists = self.slicing(halves, names)
            steps.append((buffer[:size], halves[self.index], lists))

        def sync() -> None:
            for whole, own, lists in steps:
                if self.trains:
                    torch._foreach_copy_(*lists)
                    dist.all_gather_single(whole, own, self.mesh.get_group())
                if dist.get_rank() != 1:
                    dist.broadcast(whole, 0, self.receivers)
                if not self.trains:
                    torch._foreach_copy_(*lists)

        yield sync

    @contextmanager
    def checkpoint_in_ram(self):
        state = self.state.state_dict() if isinstance(self.state, torch.nn.Module) else self.state
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        with self.folder() as folder, warnings.catch_warnings(action="ignore"):

            def sync() -> None:
                if self.trains:
                    writer = dcp.FileSystemWriter(folder, sync_files=False, overwrite=True)
                    dcp.save(state, storage_writer=writer, planner=planner, process_group=self.mesh.get_group())
                dist.barrier()
                if not self.trains:
                    dcp.load(state, checkpoint_id=folder, process_group=self.mesh.get_group())

            yield sync

    @contextmanager
    def bare_socket(self):
        """Each trainer rank sends one flat buffer to one generator rank."""
        host, port = [shared(free_address) for _ in range(2)][self.index].split(":")
        data = (torch.ones(self.half, dtype=torch.bfloat16) if self.trains else self.flat[0]).view(torch.uint8).numpy()
        listener = socket.create_server((host, int(port))) if self.trains else None
        dist.barrier()
        with listener.accept()[0] if listener else socket.create_connection((host, int(port))) as link:
            yield (lambda: link.sendall(data)) if self.trains else (lambda: link.recv_into(data, 0, socket.MSG_WAITALL))

    @contextmanager
    def folder(self):
        folder = shared(lambda: tempfile.mkdtemp(dir="/dev/shm"))
        try:
            yield folder
            dist.barrier()
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def verify(self) -> None:
        if not self.trains:
            check_and_clear(self.kind, self.local, self.index)


def measure(kind: str, rounds: int, peers: bool) -> dict[str, tuple[float, float]]:
    """For each way to sync, its seconds and those of the limit that took turns with it."""
    rank, results = Rank(kind), {}
    ways = {"staged": lambda: rank.ours("staged"), "direct": lambda: rank.ours("direct")}
    if peers:
        ways["no protocol, staged"] = lambda: rank.no_protocol("staged")
        ways["no protocol, direct"] = lambda: rank.no_protocol("direct")
        ways["gather and broadcast"] = rank.gather_and_broadcast
    for name, way in ways.items():
        with way() as sync:
            gc.collect()
            few = name.startswith("gather")
            results[name] = tuple(medians({name: sync, "limit": rank.one_copy}, 3 if few else rounds).values())
        rank.verify()
        del sync
    if peers:
        with rank.checkpoint_in_ram() as sync:
            best = min(span(sync) for _ in range(1 if kind == "MoE" else 2))
        results["checkpoint in RAM"] = best, results["staged"][1]
        rank.verify()
    with rank.ours("direct", "tcp") as sync, rank.bare_socket() as send:
        results["tcp"] = tuple(medians({"tcp": sync, "socket": send}, rounds).values())
    rank.verify()
    with rank.ours("direct", "tcp", rank.cut_as_the_trainer()) as sync, rank.bare_socket() as send:
        results["tcp, same cut"] = tuple(medians({"tcp": sync, "socket": send}, rounds).values())
    results["direct push"] = statistics.median(rank.pushes or [0]), results["direct"][1]
    return results
