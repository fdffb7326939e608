"""End a worker together with every process that it has started.

As a program, this does so once the worker or its driver has gone. A worker that runs a user's code cannot be relied on
for that: a stuck call may hold its interpreter, and the kernel's signal at a parent's death reaches no further child.
It is run by its path, and imports nothing of ours, so that it starts at once and stays small.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil

_POLL_SECONDS = 0.1


def start() -> None:
    """Guard this process. The shell returns at once, so code that waits for or ends its own children meets no guard."""
    command = [sys.executable, "-P", __file__, str(os.getpid()), str(os.getppid())]
    subprocess.run(["/bin/sh", "-c", '"$@" &', "sh", *command], stdin=subprocess.DEVNULL, check=True)


def end_all_of(worker: int, *, running: bool) -> None:
    """Kill the worker's descendants, its session, and last its group, to which the caller may belong.

    Once the worker is no longer `running`, its number may be another process's, so no descendants are looked for.
    """
    members = []
    if running:
        with contextlib.suppress(psutil.Error):
            members = [each.pid for each in psutil.Process(worker).children(recursive=True)]
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == worker:
                members.append(pid)
    groups = set()
    for pid in members:
        with contextlib.suppress(OSError):
            groups.add(os.getpgid(pid))
    for group in (*(groups - {worker, os.getpgrp()}), worker):
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)


def _watch(worker: int, driver: int) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a scheduler sends them to every process of a job
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(worker)
        while process.ppid() == driver and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
        process.suspend()  # or it could start more
    end_all_of(worker, running=True)  # its number stays taken while this process is in its session


if __name__ == "__main__":
    _watch(*map(int, sys.argv[1:]))
