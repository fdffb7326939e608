"""Workers as child processes on this host."""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator

import psutil

from shardwise.base.wire import Channel
from shardwise.errors import RunError
from shardwise.rl.workers import guard, serve
from shardwise.rl.workers.messages import MAX_CALL_BYTES, PREEMPTION_SIGNALS
from shardwise.rl.workers.remote import Spec

_STANDARD_OUTPUT, _STANDARD_ERROR = 1, 2
_EXIT_SECONDS = 5.0
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}
_DEFAULTS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
}
# How long an OpenMP thread spins before it sleeps. The default, 300,000, burns the time that a busy host would give
# the thread that it waits for. This still bridges the gap between two operations.
_SPINS = 5000


def _thread_settings(sharing: int) -> dict[str, str]:
    """For a worker that computes at the same time as `sharing - 1` others."""
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
    settings = {"OMP_NUM_THREADS": str(max(1, cores // sharing))}
    if "OMP_WAIT_POLICY" not in os.environ:  # a count would override the user's policy
        settings["GOMP_SPINCOUNT"] = str(_SPINS)
    return settings


class LocalProcess:
    def __init__(self, spec: Spec) -> None:
        python = spec.python or sys.executable
        with self._starting(spec, python) as descriptor:
            self._child = subprocess.Popen(
                [python, "-P", "-m", serve.__name__, *serve.arguments_for(descriptor, spec)],
                env={**_DEFAULTS, **_thread_settings(spec.sharing), **spec.environment, **os.environ},
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,
                pass_fds=[descriptor],
                start_new_session=True,  # Ctrl-C reaches the driver alone
            )
        self.pid = self._child.pid

    def ending(self) -> str | None:
        code = self._poll()
        if code is None:
            return None
        return (
            f"was killed by {_SIGNAL_NAMES.get(-code, f'signal {-code}')}" if code < 0 else f"exited with code {code}"
        )

    def kill(self) -> None:
        guard.end_all_of(self.pid, running=self._poll() is None)
        self._reap()

    def _poll(self) -> int | None:
        return self._child.poll()

    def _reap(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_EXIT_SECONDS)

    @contextlib.contextmanager
    def _starting(self, spec: Spec, program: str) -> Iterator[int]:
        try:
            ours, theirs = socket.socketpair()
        except OSError as error:
            raise RunError(f"cannot start {spec.name}: {error.strerror}") from None
        self.channel = Channel(ours, spec.name, MAX_CALL_BYTES)
        # The child inherits the block, so a signal that comes before its handlers exist waits for them.
        unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTION_SIGNALS)
        try:
            yield theirs.fileno()
        except OSError as error:
            ours.close()
            raise RunError(f"cannot start {spec.name} with {program}: {error.strerror}") from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
            theirs.close()


class ForkedProcess(LocalProcess):
    """A copy of the driver, for a reward function that exists only in its memory."""

    def __init__(self, spec: Spec) -> None:
        with self._starting(spec, "fork") as descriptor:
            self._copy = multiprocessing.get_context("fork").Process(target=self._serve, args=(descriptor, spec))
            self._copy.start()
        self.pid = self._copy.pid or 0

    def _serve(self, descriptor: int, spec: Spec) -> None:
        os.setsid()
        os.dup2(_STANDARD_ERROR, _STANDARD_OUTPUT)
        sys.stdout = sys.stderr = os.fdopen(_STANDARD_ERROR, "w", 1, closefd=False)  # a notebook's belong to its kernel
        self.channel.socket.close()
        serve.main(*serve.arguments_for(descriptor, spec))

    def _poll(self) -> int | None:
        try:
            return self._copy.exitcode
        except ValueError:  # it has been reaped and closed
            return -signal.SIGKILL

    def _reap(self) -> None:
        with contextlib.suppress(ValueError):
            self._copy.kill()  # it may not have its own group yet
            self._copy.join(_EXIT_SECONDS)
            self._copy.close()  # or its pipes would stay open until the next garbage collection
