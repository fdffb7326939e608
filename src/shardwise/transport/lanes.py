"""A reader's threads and transfer buffers. Every buffer comes from here, so the budget holds."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial

import torch

from shardwise import device
from shardwise.sizes import WIDEST_ELEMENT

MAX_BATCH_BYTES = 2 << 20  # stays in cache between the socket and the unpacking
_MOST_LANES = max(2, min(4, len(os.sched_getaffinity(0))))
_SMALLEST_USEFUL_BATCH = 256 << 10
# A lane's part of the budget, in batches: the packed one, a delta, and the temporaries of applying or casting it.
_BATCHES_PER_LANE = 4


class Buffers:
    """Byte buffers of one size, each made when it is first needed."""

    def __init__(self, nbytes: int, *, pinned: bool) -> None:
        self.nbytes, self._pinned = nbytes, pinned
        self._made: dict[object, torch.Tensor] = {}

    def get(self, role: object, on: torch.device = device.HOST) -> torch.Tensor:
        if (role, on) not in self._made:
            self._made[role, on] = device.byte_buffer(self.nbytes, on, pinned=self._pinned)
        return self._made[role, on]

    def lazy(self, role: object, on: torch.device = device.HOST) -> Callable[[], torch.Tensor]:
        return partial(self.get, role, on)

    def free(self) -> None:
        self._made.clear()


class Lanes:
    """While one lane unpacks a batch, the others receive theirs."""

    def __init__(self, budget: int, *, pinned: bool) -> None:
        self.budget = budget
        self.count = max(1, min(_MOST_LANES, budget // (_BATCHES_PER_LANE * _SMALLEST_USEFUL_BATCH)))
        share = min(MAX_BATCH_BYTES, budget // (self.count * _BATCHES_PER_LANE))
        self.batch_bytes = max(1, share // WIDEST_ELEMENT) * WIDEST_ELEMENT
        self.buffers = Buffers(self.batch_bytes, pinned=pinned)
        self._threads = ThreadPoolExecutor(self.count, "shardwise-lane")

    def run(self, jobs: Iterable[tuple[int | None, Callable[[], int]]], interrupt: Callable[[], None]) -> int:
        """Run each job on its lane (None: on this thread) and sum the results. Nothing writes after this ends."""
        by_lane = defaultdict(list)
        for lane, job in jobs:
            by_lane[lane].append(job)
        inline = by_lane.pop(None, [])
        if not by_lane:
            return _in_turn(inline)
        futures = [self._threads.submit(_in_turn, queue) for queue in by_lane.values()]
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


def _in_turn(jobs: list[Callable[[], int]]) -> int:
    return sum(job() for job in jobs)
