"""A worker process: builds one object, and runs the driver's calls on it, in order, on the main thread."""

import ctypes
import logging
import os
import pkgutil
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, get_type_hints

import msgspec

from shardwise.base import memory, threads
from shardwise.base.text import encodable
from shardwise.base.wire import Channel, ConnectionLostError, Message, Refusal
from shardwise.errors import RunError, ShardwiseError
from shardwise.rl.workers import guard
from shardwise.rl.workers import messages as m
from shardwise.rl.workers.workers import Spec

_PR_SET_PDEATHSIG = 1
_GUARDED = "guarded"

Send = Callable[[Message], None]


class Host:
    def __init__(self, name: str, entry: str, send: Send) -> None:
        self._name, self._entry, self._send = name, entry, send
        self._worker: Any = None
        self._highest = memory.Peak()

    def answer(self, call: m.Call) -> None:
        result, failure = None, None
        try:
            if isinstance(result := self._run(call), Iterator):
                items, result = result, None
                for item in items:
                    self._send(m.Item(_encoded(item)))
        except Exception as error:
            refusal = Refusal.of(self._explain(error))
            failure = Refusal(refusal.kind, encodable(refusal.text))
        self._send(m.Answer(_encoded(result), failure, self._take_peak()))

    def _run(self, call: m.Call) -> object:
        if call.method == m.SNAPSHOT:
            return self._snapshot()
        kind = pkgutil.resolve_name(self._entry)
        types = get_type_hints(getattr(kind, call.method)).values()
        arguments = [msgspec.msgpack.decode(raw, type=each) for raw, each in zip(call.arguments, types, strict=False)]
        if call.method != m.CONSTRUCT:
            return getattr(self._worker, call.method)(*arguments)
        self._worker = kind(*arguments)
        return None

    def _explain(self, error: Exception) -> ShardwiseError:
        if memory.is_exhausted(error):
            self._take_peak()
            return RunError(f"{self._name} ran out of memory: {error}\n{self._snapshot()}")
        if isinstance(error, ShardwiseError):
            return error
        return RunError(f"{self._name} failed:\n{traceback.format_exc().rstrip()}")

    def _take_peak(self) -> memory.Peak:
        peak = memory.take_peak()
        self._highest = self._highest.higher(peak)
        return peak

    def _snapshot(self) -> str:
        if not hasattr(self._worker, "memory_holders"):
            return ""
        return memory.format_snapshot(
            self._name, self._worker.memory_holders(), self._highest, *self._worker.memory_remainder
        )


class _ToDriver(logging.Handler):
    def __init__(self, send: Send) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(m.Notice(record.levelno, encodable(record.getMessage())))


def _encoded(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.msgpack.encode(value))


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
    calls: queue.SimpleQueue[m.Call] = queue.SimpleQueue()
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()

    def send(message: Message) -> None:
        with sending:
            channel.send(message)

    def listen() -> None:
        while True:
            calls.put(channel.receive(m.Call))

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
    host = Host(name, entry, send)
    worker_pid = os.getpid()
    try:
        while True:
            host.answer(calls.get())
    except ConnectionLostError as error:
        if os.getpid() != worker_pid:  # a fork in a reward function, which returned or raised `SystemExit`
            os._exit(0)
        leave(error)


if __name__ == "__main__":
    main(*sys.argv[1:])
