"""Over a `torch.distributed` group. The holder sends from the thread that called `push`.

A second thread must not use NCCL while the trainer runs collectives of its own. A reader asks one
holder at a time, and a holder serves one reader at a time, so no two can wait for each other.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch.distributed import ProcessGroup, Work

from shardwise.base.wire import Channel, Message, Ok
from shardwise.errors import InputError, SyncError
from shardwise.weights import device
from shardwise.weights.transport.packing import Packed, Read
from shardwise.weights.transport.protocol import Holder, Index, Reader, Seconds, Snapshot, Task
from shardwise.weights.transport.routes import Route, RoutedLink, Routes

_TAG = 0x5357
_POLL_SECONDS = 0.001
_TURNS = 2
_BATCHES_A_DEADLINE = 32  # few enough that queueing them cannot block the host


class SendToRank(Message, frozen=True, tag="SendToRank"):
    route: Index
    slot: Index
    rank: Index
    patience: Seconds


class GroupSender:
    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self._jobs: queue.Queue[tuple[SendToRank, Routes, Channel, threading.Event]] = queue.Queue()

    def submit(self, request: SendToRank, routes: Routes, channel: Channel) -> None:
        """Called on a connection's thread, which must leave the channel alone until the job is done."""
        if request.rank >= self.group.size():
            raise SyncError(f"the group has no rank {request.rank}")
        done = threading.Event()
        self._jobs.put((request, routes, channel, done))
        done.wait(request.patience)

    def serve_until(self, finished: Callable[[], bool]) -> None:
        while not finished():
            try:
                request, routes, channel, done = self._jobs.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            try:
                route = routes.packed(request.route, request.slot, device.for_group(self.group), turns=_TURNS)
                channel.send(Ok())
                _Exchanges(self.group, request.rank, request.patience).send(route)
            finally:
                done.set()


class GroupLink(RoutedLink):
    name = "group"

    def __init__(self, holder: Holder, reader: Reader) -> None:
        if reader.group is None or holder.endpoint.group_rank is None:
            raise InputError('transport="group" needs the same group= on the Publisher and the Subscriber')
        super().__init__(holder, reader)
        self._group, self._sender = reader.group, holder.endpoint.group_rank
        self.lanes, self.on = 1, device.for_group(reader.group)
        self.turns = _TURNS
        if self.on != device.HOST:
            self.buffers = reader.lanes.wide_buffers

    def prepare(self, reads: list[Read]) -> list[Task]:
        return [Task(None, task.run) for task in super().prepare(reads)]

    def run(self, route: Route, snapshot: Snapshot) -> int:
        patience = self.reader.patience
        route.channel.call(SendToRank(route.number, snapshot.slot, self._group.rank(), patience), Ok, patience)
        _Exchanges(self._group, self._sender, patience).receive(route.packed)
        return sum(packed.flat.nbytes for packed in route.packed)


class _Exchanges:
    """The batches of one route, to or from one rank. One is packed or unpacked while another is under way."""

    def __init__(self, group: ProcessGroup, rank: int, patience: float) -> None:
        self._group, self._rank, self._patience = group, rank, timedelta(seconds=patience)
        self._under_way: deque[tuple[Work, Packed]] = deque()
        self._finished = 0

    def send(self, batches: Sequence[Packed]) -> None:
        with self._explaining_failures():
            for batch in batches:
                if len(self._under_way) == _TURNS:
                    self._finish_oldest()
                _order(batch, batch.start_gather())
                self._under_way.append((self._group.send([_bytes_of(batch)], self._rank, _TAG), batch))
            while self._under_way:
                self._finish_oldest()

    def receive(self, batches: Sequence[Packed]) -> None:
        with self._explaining_failures():
            for batch in batches:
                if len(self._under_way) == _TURNS:
                    self._unpack(self._finish_oldest())
                self._under_way.append((self._group.recv([_bytes_of(batch)], self._rank, _TAG), batch))
            while self._under_way:
                self._unpack(self._finish_oldest())

    def _unpack(self, batch: Packed) -> None:
        _order(batch, batch.start_scatter())

    def _finish_oldest(self) -> Packed:
        """On an accelerator a wait with no limit only orders the stream; one with a limit polls each millisecond."""
        work, batch = self._under_way.popleft()
        self._finished += 1
        if batch.flat.is_cpu or not self._under_way or self._finished % _BATCHES_A_DEADLINE == 0:
            work.wait(self._patience)
        else:
            work.wait()
        return batch

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise SyncError(f"the exchange with rank {self._rank} of the group failed: {error}") from None


def _order(batch: Packed, copied: device.Mark) -> None:
    """An accelerator's exchange follows its stream, but the host's would overtake the copies."""
    if batch.flat.is_cpu:
        copied.wait()


def _bytes_of(batch: Packed) -> torch.Tensor:
    return batch.flat.view(torch.uint8)
