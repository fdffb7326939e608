"""Over a `torch.distributed` group. The holder sends from the thread that called `push`.

A second thread must not use NCCL while the trainer runs collectives of its own. A reader asks one
holder at a time, and a holder serves one reader at a time, so no two can wait for each other.
"""

import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import ProcessGroup

from shardwise import device
from shardwise.errors import InputError, SyncError
from shardwise.transport.packing import Read
from shardwise.transport.protocol import Holder, Index, Reader, Seconds, Snapshot, Task
from shardwise.transport.routes import Route, RoutedLink, Routes
from shardwise.wire import Channel, Message, Ok

_TAG = 0x5357
_POLL_SECONDS = 0.001


class SendToRank(Message, frozen=True):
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
                route = routes.packed(request.route, request.slot, device.for_group(self.group))
                channel.send(Ok())
                for packed in route:
                    packed.gather()
                    _exchange(self.group.send, packed.flat, request.rank, request.patience)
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

    def prepare(self, reads: list[Read]) -> list[Task]:
        return [Task(None, task.run) for task in super().prepare(reads)]

    def run(self, route: Route, snapshot: Snapshot) -> int:
        patience = self.reader.patience
        route.channel.call(SendToRank(route.number, snapshot.slot, self._group.rank(), patience), Ok, patience)
        for packed in route.packed:
            _exchange(self._group.recv, packed.flat, self._sender, patience)
            packed.scatter()
        return sum(packed.flat.nbytes for packed in route.packed)


def _exchange(operation: Callable[..., Any], flat: torch.Tensor, rank: int, seconds: float) -> None:
    try:
        operation([flat.view(torch.uint8)], rank, _TAG).wait(timedelta(seconds=seconds))
    except RuntimeError as error:
        raise SyncError(f"the exchange with rank {rank} of the group failed: {error}") from None
