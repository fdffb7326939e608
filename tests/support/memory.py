"""Count the memory that a block of code takes."""

from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace


def _status(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


@contextmanager
def resident_rise():
    """How far this process's resident memory peaks above where it began, mapped pages included."""
    rise = SimpleNamespace()
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    yield rise
    rise.bytes = _status("VmHWM") - before


def shared_mappings():
    return Path("/proc/self/maps").read_text().count("memfd:shardwise")
