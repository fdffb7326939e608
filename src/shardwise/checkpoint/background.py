"""Finish a save on a thread, from one copy of the state."""

import logging
import threading
from collections.abc import Callable, Sequence

import torch

from shardwise import device, disk
from shardwise.checkpoint.peers import Peers
from shardwise.errors import DeadlineError
from shardwise.transport.copying import CopyList

_ALIGNMENT = 8

log = logging.getLogger(__name__)


class PendingSave:
    """A save that may still be under way."""

    def __init__(self, finish: Callable[[], None], timeout: float) -> None:
        self._failure: Exception | None = None
        self._timeout = timeout
        # Not a daemon: the interpreter waits for the save before it exits.
        self._thread = threading.Thread(target=self._run, args=(finish,), name="shardwise-save", daemon=False)
        self._thread.start()

    def done(self) -> bool:
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return once the checkpoint is durable, or raise what went wrong."""
        self._thread.join(self._timeout)
        if not self.done():
            raise DeadlineError(f"the save has not ended after {self._timeout:g} s")
        if _snapshots.pending is self:
            _snapshots.pending = None
        if self._failure:
            raise self._failure

    def _run(self, finish: Callable[[], None]) -> None:
        try:
            finish()
        except Exception as error:
            log.error("a background save failed: %s", error)
            self._failure = error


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
    pending = _snapshots.pending = PendingSave(lambda: write(source), timeout)
    if streams:
        pending.wait()
    return pending


def free() -> None:
    _snapshots.free()
