"""Finish a save on a thread, from one copy of the state."""

import logging
import threading
from collections.abc import Callable, Collection, Sequence

import torch

from shardwise.base import threads
from shardwise.errors import DeadlineError
from shardwise.weights import device, disk
from shardwise.weights.checkpoint.peers import Peers
from shardwise.weights.transport.copying import CopyList

_ALIGNMENT = 64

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
    """Keeps the copy between saves: fresh memory is several times slower to write, and cutting it up takes time."""

    def __init__(self) -> None:
        self.pending: PendingSave | None = None
        self._kinds: list[tuple[torch.Size, torch.dtype, torch.device]] = []
        self._copies: list[torch.Tensor] = []

    def take(self, views: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        devices = device.accelerators(views)
        kinds = [(view.shape, view.dtype, view.device) for view in views]
        if kinds != self._kinds:
            self.free()
            self._copies, self._kinds = _host_tensors_like(views, devices), kinds
        if devices:
            device.synchronize(devices)
            CopyList(zip(self._copies, views, strict=True)).run_and_wait()
        elif views:  # within the host, preparing the copies would cost more than it saves
            with torch.inference_mode():
                torch._foreach_copy_(self._copies, list(views))
        return self._copies

    def free(self) -> None:
        self._kinds, self._copies = [], []


def _host_tensors_like(views: Sequence[torch.Tensor], devices: Collection[torch.device]) -> list[torch.Tensor]:
    """Dense ones, in one buffer."""
    sizes = [-(-view.nbytes // _ALIGNMENT) * _ALIGNMENT for view in views]
    blocks = device.host_buffer(sum(sizes), devices).split(sizes) if sizes else []
    return [block[: view.nbytes].view(view.dtype).view(view.shape) for block, view in zip(blocks, views, strict=True)]


_snapshots = _Snapshots()


def settle() -> None:
    """Wait for the last background save, and raise its failure if nobody has heard of it."""
    if _snapshots.pending:
        _snapshots.pending.wait()


def _finish_before_exit() -> None:
    if _snapshots.pending:
        _snapshots.pending._job.join(_snapshots.pending._timeout)


# An ending interpreter closes its thread pools, which a save needs, before it waits for threads or runs `atexit`.
threading._register_atexit(_finish_before_exit)  # type: ignore[attr-defined]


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
