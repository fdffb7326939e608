"""A worker process: its connection to the driver, its signs of life, and its end."""

import asyncio
import ctypes
import logging
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from shardwise.base import threads
from shardwise.base.text import encodable
from shardwise.base.wire import Channel, ConnectionLostError, Message
from shardwise.errors import ShardwiseError
from shardwise.rl.workers import guard
from shardwise.rl.workers import messages as m
from shardwise.rl.workers.host import Host, Send
from shardwise.rl.workers.remote import Spec

_PR_SET_PDEATHSIG = 1
_GUARDED = "guarded"


class _Inbox:
    """Takes the driver's messages from the thread that listens to the main one."""

    def __init__(self) -> None:
        self._messages: queue.SimpleQueue[m.ToWorker] = queue.SimpleQueue()
        self._announce: Callable[[], object] = lambda: None

    def put(self, message: m.ToWorker) -> None:
        self._messages.put(message)
        self._announce()

    def hand_to(self, host: Host, failures: threads.Failures) -> None:
        """Have `host` take every message, for as long as the process lives."""
        host.take(self._messages.get())  # which builds the object
        if not host.needs_event_loop:
            while True:
                host.take(self._messages.get())

        def take_all() -> None:
            try:
                while not self._messages.empty():
                    host.take(self._messages.get())
            except ConnectionLostError as error:  # the loop would only log it
                failures.record("answer", error)

        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        self._announce = lambda: loop.call_soon_threadsafe(take_all)
        self._announce()
        loop.run_forever()


class _ToDriver(logging.Handler):
    def __init__(self, send: Send) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(m.Notice(record.levelno, encodable(record.getMessage())))


def _pass_on_to_no_child(handler: Callable[[int, Any], None], connection: socket.socket) -> None:
    """A process that this one forks gets the usual response to signals, so that `terminate` ends it."""
    forking = threading.local()

    def block() -> None:  # Python would drop a signal that came before the handler is gone
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, m.PREEMPTION_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def reset() -> None:
        for number in m.PREEMPTION_SIGNALS:
            if signal.getsignal(number) is handler:
                signal.signal(number, signal.SIG_DFL)
        connection.close()
        logging.getLogger("shardwise").handlers = []
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)


def arguments_for(descriptor: int, spec: Spec) -> list[str]:
    """Those of `main`."""
    return [str(descriptor), spec.name, spec.entry, _GUARDED if spec.guarded else ""]


def main(descriptor: str, name: str, entry: str, guarded: str) -> None:
    if guarded:
        guard.start()
    else:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # also if a stuck call holds the interpreter
    os.set_inheritable(int(descriptor), False)
    channel, sending = Channel(socket.socket(fileno=int(descriptor)), "the driver", m.MAX_CALL_BYTES), threading.Lock()
    inbox = _Inbox()
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()

    def send(message: Message) -> None:
        with sending:
            channel.send(message)

    def listen() -> None:
        while True:
            inbox.put(channel.receive(m.ToWorker))

    def beat() -> None:
        while True:
            send(m.Beat())
            time.sleep(m.BEAT_SECONDS)

    def pass_signals_on() -> None:
        """The driver decides when to stop, because a checkpoint needs every rank."""
        while True:
            send(m.Signalled(signals.get()))

    def note_signal(number: int, frame: object) -> None:
        signals.put(number)

    def leave(error: ShardwiseError) -> None:
        """The driver, if it is still there, finds this worker lost."""
        try:
            if not isinstance(error, ConnectionLostError):
                print(f"{name}: {error}", file=sys.stderr, flush=True)
            guard.end_all_of(os.getpid(), running=True)  # with whatever a reward function or an engine started
        finally:
            os.killpg(0, signal.SIGKILL)

    for number in m.PREEMPTION_SIGNALS:
        signal.signal(number, note_signal)
        signal.siginterrupt(number, False)
    _pass_on_to_no_child(note_signal, channel.socket)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, m.PREEMPTION_SIGNALS)
    notices = logging.getLogger("shardwise")
    notices.handlers, notices.propagate = [_ToDriver(send)], False
    notices.setLevel(logging.INFO)
    failures = threads.Failures(wake=leave)
    threads.start("listen", listen, errors_to=failures)
    threads.start("beat", beat, errors_to=failures)
    threads.start("signals", pass_signals_on, errors_to=failures)
    host = Host(name, entry, send, failures)
    worker_pid = os.getpid()
    try:
        inbox.hand_to(host, failures)
    except ConnectionLostError as error:
        if os.getpid() != worker_pid:  # a fork in a reward function, which returned or raised `SystemExit`
            os._exit(0)
        leave(error)


if __name__ == "__main__":
    main(*sys.argv[1:])
