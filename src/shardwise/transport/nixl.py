"""RDMA through NIXL: the reader fetches runs of bytes from the holder's registered memory."""

import contextlib
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from shardwise import extras
from shardwise.errors import DeadlineError, SyncError
from shardwise.transport import address
from shardwise.transport.host import Array
from shardwise.transport.packing import Packed, Read, batches
from shardwise.transport.protocol import Holder, Reader, Snapshot, Source, Task
from shardwise.transport.regions import Placement, locate
from shardwise.wire import Message

_QUIET = {"AWS_EC2_METADATA_DISABLED": "true", "NIXL_TELEMETRY_ENABLE": "n", "NIXL_LOG_LEVEL": "ERROR"}
_POLL_SECONDS = 5e-5
_IDLE_MICROSECONDS = 100_000


class Region(NamedTuple):
    address: int
    kind: str  # NIXL's DRAM or VRAM
    device: int

    @staticmethod
    def of(memory: torch.UntypedStorage | torch.Tensor) -> "Region":
        return Region(memory.data_ptr(), "DRAM" if memory.device.type == "cpu" else "VRAM", memory.device.index or 0)


class Expose(Message, frozen=True):
    pass


class Exposure(Message, frozen=True):
    metadata: bytes
    regions: list[Region]
    slots: list[list[Placement]]


def has_rdma() -> bool:
    return find_spec("nixl") is not None and any(Path("/sys/class/infiniband").glob("*"))


class Agent:
    """A NIXL agent with the memory registered in it."""

    def __init__(self, ip: str | None) -> None:
        for name, value in _QUIET.items():
            os.environ.setdefault(name, value)
        nixl = extras.load("nixl", "nixl", 'transport="nixl"')
        self.api = nixl.nixl_agent(f"shardwise-{secrets.token_hex(8)}", nixl.nixl_agent_config(backends=[]))
        # NIXL's Python class gives its progress thread no delay, which would spin on a core between syncs.
        config = nixl._bindings.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
        self.api.agent = nixl._bindings.nixlAgent(self.api.name, config)
        # Without RDMA hardware UCX uses TCP, and would listen on every interface.
        if ip and not has_rdma() and (interface := address.interface_name(ip)):
            os.environ.setdefault("UCX_NET_DEVICES", interface)
        self.api.create_backend("UCX", {})
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._registrations: list[Any] = []

    def register(self, storages: Iterable[torch.UntypedStorage]) -> None:
        new = defaultdict(list)
        for storage in storages:
            if storage.data_ptr() not in self._storages:
                self._storages[storage.data_ptr()] = storage
                region = Region.of(storage)
                new[region.kind].append((region.address, storage.nbytes(), region.device, ""))
        self._registrations += [self.api.register_memory(ranges, kind) for kind, ranges in new.items()]

    def expose(self, source: Source) -> Exposure:
        storages, slots = locate(source)
        self.register(storages)
        return Exposure(self.api.get_agent_metadata(), list(map(Region.of, storages)), slots)

    def close(self) -> None:
        while self._registrations:
            self.api.deregister_memory(self._registrations.pop())
        self._storages.clear()


class _Step(NamedTuple):
    """Reads that are posted together, and what unpacks them if they land in the buffer."""

    handles: list[list[Any]]  # by slot
    packed: Packed | None


class NixlLink:
    name = "nixl"

    def __init__(self, holder: Holder, reader: Reader) -> None:
        self._holder, self._reader = holder, reader
        self._handles: list[Any] = []
        channel = reader.dial(holder)
        try:
            if reader.nixl_agent is None:
                reader.nixl_agent = Agent(reader.interface_ip or channel.socket.getsockname()[0])
            self._exposure = channel.call(Expose(), Exposure, reader.patience)
        finally:
            channel.close()
        self._agent: Agent = reader.nixl_agent
        self._remote = self._call(self._agent.api.add_remote_agent, self._exposure.metadata)

    def prepare(self, reads: list[Read]) -> list[Task]:
        def lands_in_place(read: Read) -> bool:
            return read.target.dtype == read.dtype and read.target.is_contiguous()

        lanes = self._reader.lanes
        in_place = list(filter(lands_in_place, reads))
        steps = [self._step(in_place, [read.target for read in in_place], None)] if in_place else []
        for batch in batches(
            (read for read in reads if not lands_in_place(read)), lanes.batch_bytes, lambda r: r.dtype
        ):
            packed = Packed([read.target for read in batch], batch[0].dtype, lanes.buffers.lazy(0))
            steps.append(self._step(batch, packed.flat.split([read.box.numel for read in batch]), packed))
        # On lane 0, whose buffer it uses. That also keeps the agent to one thread at a time.
        return [Task(0, partial(self._run, steps, sum(read.nbytes for read in reads)))]

    def interrupt(self) -> None:
        """A posted read cannot be taken back; it ends within the reader's patience."""

    def close(self) -> None:
        with contextlib.suppress(SyncError):  # the holder may be gone
            for handle in self._handles:
                self._call(handle.release)
            self._call(self._agent.api.remove_remote_agent, self._remote)

    def _step(self, reads: list[Read], landings: Iterable[torch.Tensor], packed: Packed | None) -> _Step:
        pairs = list(zip(reads, landings, strict=True))
        self._call(self._agent.register, [landing.untyped_storage() for _, landing in pairs])
        return _Step([self._handles_for(pairs, slot) for slot in self._exposure.slots], packed)

    def _handles_for(self, pairs: list[tuple[Read, torch.Tensor]], slot: list[Placement]) -> list[Any]:
        by_kinds: dict[tuple[str, str], list[tuple[Array, Array]]] = defaultdict(list)
        for read, landing in pairs:
            here, there = Region.of(landing), self._exposure.regions[slot[read.piece].region]
            starts, length = slot[read.piece].byte_runs(read)
            local = _descriptors(here, np.arange(len(starts)) * length, length)
            by_kinds[here.kind, there.kind].append((local, _descriptors(there, starts, length)))
        api, handles = self._agent.api, []
        for kinds, lists in by_kinds.items():
            sides = zip(zip(*lists, strict=True), kinds, strict=True)
            local, remote = (api.get_xfer_descs(np.concatenate(side), kind) for side, kind in sides)
            handles.append(self._call(api.initialize_xfer, "READ", local, remote, self._remote))
        self._handles += handles
        return handles

    def _run(self, steps: list[_Step], nbytes: int, snapshot: Snapshot) -> int:
        api = self._agent.api
        for step in steps:
            deadline = time.monotonic() + self._reader.patience
            for handle in step.handles[snapshot.slot]:
                state = self._call(api.transfer, handle)
                while state == "PROC":
                    if time.monotonic() > deadline:
                        raise DeadlineError(f"a NIXL read from {self._holder.name} did not end in time")
                    time.sleep(_POLL_SECONDS)
                    state = self._call(api.check_xfer_state, handle)
                if state != "DONE":
                    raise SyncError(f"a NIXL read from {self._holder.name} failed")
            if step.packed:
                step.packed.scatter()
        return nbytes

    def _call(self, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:  # NIXL's errors have no common root
            raise SyncError(f"NIXL cannot read from {self._holder.name}: {error}") from None


def _descriptors(region: Region, offsets: Array, length: int) -> Array:
    rows = np.empty((len(offsets), 3), np.uint64)
    rows[:, 0], rows[:, 1], rows[:, 2] = offsets + region.address, length, region.device
    return rows
