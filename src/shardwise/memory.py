"""What a process's memory holds, and how high it has peaked."""

import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from shardwise.sizes import format_bytes


class Peak(NamedTuple):
    host: int = 0
    device: int = 0


class Holder(NamedTuple):
    what: str
    place: str  # a device, the host or the disk
    nbytes: int
    remedy: str  # the settings that would lower it


def take_peak() -> Peak:
    """The most held since the last call. The host figure is resident memory, shared and mapped pages included."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    with contextlib.suppress(OSError):  # some sandboxes refuse; the figure is then the peak so far
        Path("/proc/self/clear_refs").write_text("5")
    device = sys.modules.get("shardwise.device")  # a process that has not imported it uses no accelerator
    return Peak(int(line.split()[1]) * 1024, device.take_peak_bytes() if device else 0)


def is_exhausted(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(words in str(error) for words in ("out of memory", "allocate memory"))


def format_snapshot(name: str, holders: Iterable[Holder], peak: Peak, remainder: str, remedy: str) -> str:
    lines = [
        f"  {format_bytes(each.nbytes):>10} on {each.place:<6} {each.what}; to lower it: {each.remedy}"
        for each in sorted(holders, key=lambda each: -each.nbytes)
        if each.nbytes
    ]
    title = (
        f"memory of {name}, at most {format_bytes(peak.host)} on the host and {format_bytes(peak.device)} on a device:"
    )
    return "\n".join([title, *lines, f"  the rest is the runtime, {remainder}; to lower it: {remedy}"])
