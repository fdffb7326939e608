"""Workers as child processes on this host."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

from shardwise.errors import RunError
from shardwise.run.launch.messages import MAX_CALL_BYTES, PREEMPTION_SIGNALS
from shardwise.run.launch.workers import Spec
from shardwise.wire import Channel

_STANDARD_ERROR = 2
_EXIT_SECONDS = 5.0
_DEFAULTS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
}


class LocalProcess:
    def __init__(self, spec: Spec) -> None:
        ours, theirs = socket.socketpair()
        python = spec.python or sys.executable
        # The child inherits the block, so a signal that comes before its handlers exist waits for them.
        unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTION_SIGNALS)
        try:
            self._child = subprocess.Popen(
                [python, "-P", "-m", "shardwise.run.launch.serve", str(theirs.fileno()), spec.name, spec.entry],
                env={**_DEFAULTS, **spec.environment, **os.environ},
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the driver alone
            )
        except OSError as error:
            ours.close()
            raise RunError(f"cannot start {spec.name} with {python}: {error.strerror}") from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
            theirs.close()
        self.channel = Channel(ours, spec.name, MAX_CALL_BYTES)

    def ending(self) -> str | None:
        code = self._child.poll()
        if code is None:
            return None
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait(_EXIT_SECONDS)
