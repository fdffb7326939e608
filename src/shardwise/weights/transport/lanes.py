"""A reader's threads and transfer buffers. Every buffer comes from here, so the budget holds."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from functools import partial

import torch

from shardwise.base import threads
from shardwise.base.sizes import WIDEST_ELEMENT
from shardwise.weights import device
from shardwise.weights.transport.packing import Packed

MAX_BATCH_BYTES = 2 << 20  # stays in cache between the socket and the unpacking
MAX_WIDE_BATCH_BYTES = 32 << 20  # between accelerators, where each exchange costs as much as megabytes do
_MOST_LANES = max(2, min(4, len(os.sched_getaffinity(0))))
_SMALLEST_USEFUL_BATCH = 256 << 10
# A lane's part of the budget, in batches: the packed one, a delta, and the temporaries of applying or casting it.
_BATCHES_PER_LANE = 4
_WIDE_BATCHES = 3  # two buffers, and a temporary


class Buffers:
    """Byte buffers of one size, each made when it is first needed, for the tensors on `devices` and on the host."""

    def __init__(self, nbytes: int, devices: Collection[torch.device]) -> None:
        self.nbytes, self._devices = nbytes, devices
        self.turns = 2 if devices else 1  # an accelerator copies one while the host sends or receives the other
        self._made: dict[object, torch.Tensor] = {}

    def get(self, role: object, on: torch.device = device.HOST) -> torch.Tensor:
        if (role, on) not in self._made:
            if on == device.HOST and self._devices:
                self._made[role, on] = device.host_buffer(self.nbytes, self._devices)
            else:
                self._made[role, on] = device.byte_buffer(self.nbytes, on)
        return self._made[role, on]

    def lazy(self, role: object, on: torch.device = device.HOST) -> Callable[[], torch.Tensor]:
        return partial(self.get, role, on)

    def pack(
        self,
        views: Sequence[torch.Tensor],
        dtype: torch.dtype,
        role: object,
        turn: int = 0,
        on: torch.device = device.HOST,
        *,
        in_runs: bool = False,
    ) -> Packed:
        """The views as one batch. All that share `role` must be moved by one thread."""
        return Packed(views, dtype, self.lazy((role, turn), on), on, partial(self.get, (role, "near")), in_runs=in_runs)

    def free(self) -> None:
        self._made.clear()


class Lanes:
    """While one lane unpacks a batch, the others receive theirs."""

    def __init__(self, budget: int, devices: Collection[torch.device], most: int | None = None) -> None:
        self.budget, self.devices = budget, devices
        # With accelerators a lane has a second buffer on the host, and one on each of them.
        batches = _BATCHES_PER_LANE + (1 + len(devices) if devices else 0)
        self.count = max(1, min(most or _MOST_LANES, budget // (batches * _SMALLEST_USEFUL_BATCH)))
        self.batch_bytes = _whole_elements(min(MAX_BATCH_BYTES, budget // (self.count * batches)))
        self.buffers = Buffers(self.batch_bytes, devices)
        self.spare = budget - self.count * batches * self.batch_bytes
        wide = _whole_elements(min(MAX_WIDE_BATCH_BYTES, self.spare // _WIDE_BATCHES))
        self.wide_buffers = Buffers(wide, devices) if wide > self.batch_bytes else self.buffers
        self._threads = threads.Pool("lane", self.count, errors_to=threads.RESULT)

    def run(self, jobs: Iterable[tuple[int | None, Callable[[], int]]], interrupt: Callable[[], None]) -> int:
        """Run each job on its lane (None: on this thread) and sum the results. Nothing writes after this ends."""
        by_lane = defaultdict(list)
        for lane, job in jobs:
            by_lane[lane].append(job)
        inline = by_lane.pop(None, [])
        if not by_lane:
            return _in_turn(inline)
        futures = [self._threads.submit(self._on_own_stream, queue) for queue in by_lane.values()]
        try:
            total = _in_turn(inline)
            return total + sum(future.result() for future in wait(futures, return_when=FIRST_EXCEPTION).done)
        except BaseException:
            interrupt()
            wait(futures)
            raise

    def close(self) -> None:
        self._threads.shutdown()
        self.buffers.free()
        self.wide_buffers.free()

    def _on_own_stream(self, jobs: list[Callable[[], int]]) -> int:
        with device.beside_compute(self.devices):
            return _in_turn(jobs)


def _whole_elements(nbytes: int) -> int:
    return max(1, nbytes // WIDEST_ELEMENT) * WIDEST_ELEMENT


def _in_turn(jobs: list[Callable[[], int]]) -> int:
    return sum(job() for job in jobs)
