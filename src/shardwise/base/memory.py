"""What a process's memory holds, and how high it has peaked."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from shardwise.base.sizes import format_bytes

_MFD_CLOEXEC = 1


class Peak(NamedTuple):
    host: int = 0
    device: int = 0

    def higher(self, other: "Peak") -> "Peak":
        return Peak(*map(max, self, other))


class MemoryUse(NamedTuple):
    what: str
    place: str  # a device, the host or the disk
    nbytes: int
    remedy: str  # the settings that would lower it


_SHARED, _STATUS = Path("/dev/shm"), Path("/proc/self/status")
_carried = [Peak()]  # a peak that `rise` had to reset

device_peaks: list[Callable[[], int]] = []
"""The device module adds its own measure here. A process that has not imported it uses no accelerator."""


def take_peak() -> Peak:
    """The most held since the last call. The host figure is resident memory, shared and mapped pages included."""
    host = _resident_peak()
    with contextlib.suppress(OSError):  # some sandboxes refuse; the figure is then the peak so far
        Path("/proc/self/clear_refs").write_text("5")
    carried, _carried[0] = _carried[0], Peak()
    return carried.higher(Peak(host, sum(take() for take in device_peaks)))


@contextlib.contextmanager
def rise() -> Iterator[Callable[[], int]]:
    """Gives, once it has ended, how far above its start memory went, on the host or the device."""
    before, start, risen = take_peak(), take_peak(), 0
    try:
        yield lambda: risen
    finally:
        peak = take_peak()
        risen, _carried[0] = max(0, peak.host - start.host, peak.device - start.device), before.higher(peak)


def _resident_peak() -> int:
    """gVisor keeps no peak, and there the figure is what is resident now."""
    fields = dict(line.partition(":")[::2] for line in _STATUS.read_text().splitlines())
    return int(fields.get("VmHWM", fields["VmRSS"]).split()[0]) * 1024


def is_exhausted(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(words in str(error) for words in ("out of memory", "allocate memory"))


def format_snapshot(name: str, holders: Iterable[MemoryUse], peak: Peak, remainder: str, remedy: str) -> str:
    lines = [
        f"  {format_bytes(each.nbytes):>10} on {each.place:<6} {each.what}; to lower it: {each.remedy}"
        for each in sorted(holders, key=lambda each: -each.nbytes)
        if each.nbytes
    ]
    title = (
        f"memory of {name}, at most {format_bytes(peak.host)} on the host and {format_bytes(peak.device)} on a device:"
    )
    return "\n".join([title, *lines, f"  the rest is the runtime, {remainder}; to lower it: {remedy}"])


@contextlib.contextmanager
def shared_files_unlinked() -> Iterator[None]:
    """Shared memory that this process and its children make and map meanwhile loses its name, and so dies with them."""
    import psutil

    before = set(_SHARED.glob("*"))
    yield
    new = {str(path) for path in _SHARED.glob("*") if path not in before}
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(OSError):
            for _, permissions, *_, path in map(str.split, Path(f"/proc/{process.pid}/maps").read_text().splitlines()):
                if permissions == "rw-s" and path in new:
                    Path(path).unlink(missing_ok=True)


def nameless_file(label: str) -> int:
    """The descriptor of a new file in memory. Some builds of Python, such as conda's, have no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
