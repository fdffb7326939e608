"""RDMA through NIXL: the reader fetches runs of bytes from the holder's registered memory.

Each run is one RDMA read with its own descriptor, and a column slice has a run for each row. Slices with short
rows are therefore packed by the holder, and travel over TCP beside the rest.
"""

import contextlib
import os
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch

from shardwise.base import extras
from shardwise.base.wire import ConnectionLostError, Message
from shardwise.errors import DeadlineError, SyncError
from shardwise.weights.transport import address, rdma
from shardwise.weights.transport.host import Array
from shardwise.weights.transport.packing import Packed, Read, batches
from shardwise.weights.transport.protocol import Holder, Reader, Snapshot, Source, Task
from shardwise.weights.transport.regions import Location, locate
from shardwise.weights.transport.tcp import TcpLink

_QUIET = {"AWS_EC2_METADATA_DISABLED": "true", "NIXL_TELEMETRY_ENABLE": "n", "NIXL_LOG_LEVEL": "ERROR"}
_POLL_SECONDS = 5e-5
_IDLE_MICROSECONDS = 100_000
_SHORTEST_RUN_BYTES = 4096
_DESCRIPTOR_BYTES = 64  # for one run in one slot: an address, a length, a device and a key, on each side
_DESCRIPTOR_SHARE = 0.25  # of the reader's budget
_STEP_BYTES = 256 << 20  # each step has the reader's whole patience, so a slow transfer is not taken for a stalled one


class Region(NamedTuple):
    address: int
    kind: str  # NIXL's DRAM or VRAM
    device: int

    @staticmethod
    def of(memory: torch.UntypedStorage | torch.Tensor) -> "Region":
        return Region(memory.data_ptr(), "DRAM" if memory.device.type == "cpu" else "VRAM", memory.device.index or 0)


class Expose(Message, frozen=True, tag="Expose"):
    pass


class Exposure(Message, frozen=True, tag="Exposure"):
    metadata: bytes
    regions: list[Region]
    slots: list[list[Location]]


def has_rdma() -> bool:
    return find_spec("nixl") is not None and bool(rdma.usable_devices())


@contextlib.contextmanager
def _failing_to(deed: str, kind: type[SyncError] = SyncError) -> Iterator[None]:
    """NIXL's errors have no common root, so whatever is raised here becomes ours."""
    try:
        yield
    except SyncError:
        raise
    except Exception as error:
        raise kind(f"NIXL cannot {deed}: {str(error) or type(error).__name__}") from None


class NixlAgent:
    """A NIXL agent with the memory registered in it. Every failure is a `SyncError`."""

    def __init__(self, ip: str | None) -> None:
        for name, value in _QUIET.items():
            os.environ.setdefault(name, value)
        # Without RDMA hardware UCX uses TCP, and would listen on every interface.
        if ip and not has_rdma() and (interface := address.interface_name(ip)):
            os.environ.setdefault("UCX_NET_DEVICES", interface)
        with _failing_to("start"):
            nixl = extras.load("nixl", "nixl", 'transport="nixl"')
            self.api = nixl.nixl_agent(f"shardwise-{secrets.token_hex(8)}", nixl.nixl_agent_config(backends=[]))
            # NIXL's Python class gives its progress thread no delay, which would spin on a core between syncs.
            config = nixl._bindings.nixlAgentConfig()
            config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
            self.api.agent = nixl._bindings.nixlAgent(self.api.name, config)
            self.api.create_backend("UCX", {})
        self.descriptor_bytes = 0  # that the open links spend on column slices
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._registrations: list[Any] = []
        self._links_to: Counter[str] = Counter()

    def register(self, storages: Iterable[torch.UntypedStorage]) -> None:
        new: dict[str, dict[int, torch.UntypedStorage]] = defaultdict(dict)
        for storage in storages:
            if storage.data_ptr() not in self._storages:
                new[Region.of(storage).kind][storage.data_ptr()] = storage
        for kind, by_address in new.items():
            ranges = [(start, each.nbytes(), Region.of(each).device, "") for start, each in by_address.items()]
            nbytes = sum(each.nbytes() for each in by_address.values())
            needs = "a high enough `ulimit -l`" if kind == "DRAM" else "GPUDirect RDMA"
            with _failing_to(f"register {nbytes} bytes of {kind}, which needs {needs}"):
                self._registrations.append(self.api.register_memory(ranges, kind))
            self._storages.update(by_address)

    def expose(self, source: Source) -> Exposure:
        with _failing_to("expose the holder's memory"):
            storages, slots = locate(source)
            self.register(storages)
            return Exposure(self.api.get_agent_metadata(), list(map(Region.of, storages)), slots)

    def connect(self, exposure: Exposure, holder: str) -> str:
        """The name of the holder's agent, which stays known until each of its links has called `disconnect`."""
        with _failing_to(f"connect to {holder}"):
            remote: str = self.api.add_remote_agent(exposure.metadata)
        self._links_to[remote] += 1
        return remote

    def disconnect(self, remote: str) -> None:
        self._links_to[remote] -= 1
        if not self._links_to[remote]:
            del self._links_to[remote]
            with contextlib.suppress(Exception):  # NIXL forgets a holder that has gone by itself
                self.api.remove_remote_agent(remote)

    def close(self) -> None:
        while self._registrations:
            with _failing_to("deregister memory"):
                self.api.deregister_memory(self._registrations.pop())
        self._storages.clear()


class _Step(NamedTuple):
    """Reads that are posted together, and what unpacks them if they land in a buffer."""

    handles: list[list[Any]]  # by slot
    packed: Packed | None


class NixlLink:
    """Making one, and `prepare`, raise a `SyncError` if NIXL cannot be used on either side."""

    name = "nixl"

    def __init__(self, holder: Holder, reader: Reader) -> None:
        self._holder, self._reader = holder, reader
        self._handles: list[Any] = []
        self._descriptor_bytes = 0
        self._tcp = TcpLink(holder, reader)  # it connects only if it is given reads
        with contextlib.closing(reader.dial(holder)) as channel:
            if reader.nixl_agent is None:
                reader.nixl_agent = NixlAgent(reader.interface_ip or channel.socket.getsockname()[0])
            self._exposure = channel.call(Expose(), Exposure, reader.patience)
        self._agent: NixlAgent = reader.nixl_agent
        self._remote = self._agent.connect(self._exposure, holder.name)
        self._open = True

    def prepare(self, reads: list[Read]) -> list[Task]:
        fetched, packed_by_holder = self._divide(reads)
        tasks = self._tcp.prepare(packed_by_holder)
        if fetched:
            with _failing_to(f"prepare to read from {self._holder.name}"):
                steps = self._steps(fetched)
            # All on one lane, which keeps the agent and its buffers to one thread at a time.
            tasks.append(Task(0, partial(self._run, steps, sum(read.nbytes for read in fetched))))
        return tasks

    def interrupt(self) -> None:
        """A posted read cannot be taken back; it ends within the reader's patience."""
        self._tcp.interrupt()

    def close(self) -> None:
        self._tcp.close()
        while self._handles:
            with contextlib.suppress(Exception):  # the holder may be gone
                self._handles.pop().release()
        if self._open:
            self._open = False
            self._agent.descriptor_bytes -= self._descriptor_bytes
            self._agent.disconnect(self._remote)

    def _divide(self, reads: list[Read]) -> tuple[list[Read], list[Read]]:
        """The reads for RDMA, and those whose runs are too short, or too many for the budget."""
        slots, allowed = self._exposure.slots, self._reader.lanes.budget * _DESCRIPTOR_SHARE
        fetched, packed_by_holder = [], []
        for read in reads:
            runs, run_bytes = slots[0][read.piece].count_runs(read)
            cost = runs * len(slots) * _DESCRIPTOR_BYTES
            if runs == 1:
                fetched.append(read)
            elif run_bytes >= _SHORTEST_RUN_BYTES and self._agent.descriptor_bytes + cost <= allowed:
                fetched.append(read)
                self._agent.descriptor_bytes += cost
                self._descriptor_bytes += cost
            else:
                packed_by_holder.append(read)
        return fetched, packed_by_holder

    def _steps(self, reads: list[Read]) -> list[_Step]:
        """Reads that need a cast or a scatter land in two buffers in turn, on the device of their targets."""
        lanes = self._reader.lanes
        in_place = [read for read in reads if _lands_in_place(read)]
        buffered = [read for read in reads if not _lands_in_place(read)]
        steps = [self._step(group, [read.target for read in group], None) for group in _groups(in_place)]
        for number, batch in enumerate(batches(buffered, lanes.batch_bytes, lambda read: read.dtype)):
            on = batch[0].target.device
            buffer = lanes.buffers.lazy(("nixl", number % 2), on)
            packed = Packed([read.target for read in batch], batch[0].dtype, buffer, on)
            steps.append(self._step(batch, packed.flat.split([read.box.numel for read in batch]), packed))
        return steps

    def _step(self, reads: list[Read], landings: Iterable[torch.Tensor], packed: Packed | None) -> _Step:
        pairs = list(zip(reads, landings, strict=True))
        self._agent.register(landing.untyped_storage() for _, landing in pairs)
        return _Step([self._handles_for(pairs, slot) for slot in self._exposure.slots], packed)

    def _handles_for(self, pairs: list[tuple[Read, torch.Tensor]], slot: list[Location]) -> list[Any]:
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
            handles.append(api.initialize_xfer("READ", local, remote, self._remote))
            self._handles.append(handles[-1])
        return handles

    def _run(self, steps: list[_Step], nbytes: int, snapshot: Snapshot) -> int:
        """While one step is unpacked, the next is on its way into the other buffer."""
        states = self._post(steps[0].handles[snapshot.slot])
        for step, following in zip(steps, [*steps[1:], None], strict=True):
            self._finish(step.handles[snapshot.slot], states)
            if following:
                states = self._post(following.handles[snapshot.slot])
            if step.packed:
                step.packed.scatter()
        return nbytes

    def _post(self, handles: list[Any]) -> list[str]:
        with _failing_to(f"read from {self._holder.name}", ConnectionLostError):
            return [self._agent.api.transfer(handle) for handle in handles]

    def _finish(self, handles: list[Any], states: list[str]) -> None:
        deadline = time.monotonic() + self._reader.patience
        for handle, state in zip(handles, states, strict=True):
            while state == "PROC":
                if time.monotonic() > deadline:
                    raise DeadlineError(f"a NIXL read from {self._holder.name} did not end in time")
                time.sleep(_POLL_SECONDS)
                with _failing_to(f"read from {self._holder.name}", ConnectionLostError):
                    state = self._agent.api.check_xfer_state(handle)
            if state != "DONE":
                raise ConnectionLostError(f"a NIXL read from {self._holder.name} failed")


def _lands_in_place(read: Read) -> bool:
    return read.target.dtype == read.dtype and read.target.is_contiguous()


def _groups(reads: list[Read]) -> Iterator[list[Read]]:
    """The reads in groups of at most `_STEP_BYTES`."""
    group: list[Read] = []
    filled = 0
    for whole in reads:
        for read in whole.split(_STEP_BYTES // whole.dtype.itemsize):
            if filled + read.nbytes > _STEP_BYTES:
                yield group
                group, filled = [], 0
            group.append(read)
            filled += read.nbytes
    if group:
        yield group


def _descriptors(region: Region, offsets: Array, length: int) -> Array:
    rows = np.empty((len(offsets), 3), np.uint64)
    rows[:, 0], rows[:, 1], rows[:, 2] = offsets + region.address, length, region.device
    return rows
