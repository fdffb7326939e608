"""Finish a save on a thread, from one copy of the state."""

import logging
from collections.abc import Callable, Sequence

import torch

from shardwise.base import threads
from shardwise.errors import DeadlineError
from shardwise.weights import device, disk
from shardwise.weights.checkpoint.peers import Peers
from shardwise.weights.transport.copying import CopyList

_ALIGNMENT = 8

log = logging.getLogger(__name__)


class PendingSave:
    """A save that may still be under way."""

    def __init__(self, finish: Callable[[], None], timeout: float) -> None:
        self._timeout = timeout
        # Not a daemon: the interpreter waits for the save before it exits.
        self._job = threads.start("save", _with_failure_logged, finish, errors_to=threads.RESULT, daemon=False)

    def done(self) -> bool:
        return self._job.done()

    def wait(self) -> None:
        """Return once the checkpoint is durable, or raise what went wrong."""
        if not self._job.join(self._timeout):
            raise DeadlineError(f"the save has not ended after {self._timeout:g} s")
        if _snapshots.pending is self:
            _snapshots.pending = None
        self._job.result()


def _with_failure_logged(finish: Callable[[], None]) -> None:
    """The program may end without waiting for this save."""
    try:
        finish()
    except Exception as error:
        log.error("a background save failed: %s", error)
        raise


class _Snapshots:
    """Keeps the copy's buffer between saves: fresh memory is several times slower to write."""

    def __init__(self) -> None:
        self.pending: PendingSave | None = None
        self._buffer: torch.Tensor | None = None

    def take(self, views: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        sizes = [-(-view.nbytes // _ALIGNMENT) * _ALIGNMENT for view in views]
        devices = device.accelerators(views)
        if self._buffer is None or len(self._buffer) < sum(sizes):
            self._buffer = None
            self._buffer = device.byte_buffer(sum(sizes), pinned=bool(devices))
        blocks = self._buffer[: sum(sizes)].split(sizes) if sizes else []
        copies = [b[: v.nbytes].view(v.dtype).view(v.shape) for b, v in zip(blocks, views, strict=True)]
        device.synchronize(devices)
        CopyList(zip(copies, views, strict=True)).run_and_wait()
        return copies

    def free(self) -> None:
        self._buffer = None


_snapshots = _Snapshots()


def settle() -> None:
    """Wait for the last background save, and raise its failure if nobody has heard of it."""
    if _snapshots.pending:
        _snapshots.pending.wait()


def start(
    write: Callable[[Sequence[torch.Tensor]], None], views: Sequence[torch.Tensor], peers: Peers, timeout: float
) -> PendingSave:
    """State that rests on disk is too large to copy, so then this waits while it streams."""
    streams = any(map(disk.holds, views))
    source = peers.agree(lambda: views if streams else _snapshots.take(views))

    def finish() -> None:
        with device.beside_compute(device.accelerators(source)):  # a new thread would start on the first accelerator
            write(source)

    pending = _snapshots.pending = PendingSave(finish, timeout)
    if streams:
        pending.wait()
    return pending


def free() -> None:
    _snapshots.free()
