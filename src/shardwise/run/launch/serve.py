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
import traceback
from typing import Any, get_type_hints

import msgspec

from shardwise import memory
from shardwise.errors import RunError, ShardwiseError
from shardwise.run.launch.messages import CONSTRUCT, MAX_CALL_BYTES, PREEMPTION_SIGNALS, SNAPSHOT, Answer, Call
from shardwise.wire import Channel, Refusal

_PR_SET_PDEATHSIG = 1


class Host:
    def __init__(self, name: str, entry: str) -> None:
        self._name, self._entry = name, entry
        self._worker: Any = None
        self._highest = memory.Peak()

    def answer(self, call: Call) -> Answer:
        result, failure = None, None
        try:
            result = self._run(call)
        except Exception as error:
            failure = Refusal.of(self._explain(error))
        return Answer(msgspec.Raw(msgspec.msgpack.encode(result)), failure, self._take_peak())

    def _run(self, call: Call) -> object:
        if call.method == SNAPSHOT:
            return self._snapshot()
        kind = pkgutil.resolve_name(self._entry)
        types = get_type_hints(getattr(kind, call.method)).values()
        arguments = [msgspec.msgpack.decode(raw, type=each) for raw, each in zip(call.arguments, types, strict=False)]
        if call.method != CONSTRUCT:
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
        self._highest = memory.Peak(*map(max, self._highest, peak))
        return peak

    def _snapshot(self) -> str:
        if not hasattr(self._worker, "memory_holders"):
            return ""
        return memory.format_snapshot(
            self._name, self._worker.memory_holders(), self._highest, *self._worker.memory_remainder
        )


def main(descriptor: str, name: str, entry: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # also if a stuck call holds the interpreter
    driver = os.getppid()
    for number in PREEMPTION_SIGNALS:  # the driver decides when to stop, because a checkpoint needs every rank
        signal.signal(number, lambda number, _: os.kill(driver, number))
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PREEMPTION_SIGNALS)
    logging.basicConfig(format=f"{name}: %(message)s")

    os.set_inheritable(int(descriptor), False)
    channel = Channel(socket.socket(fileno=int(descriptor)), "the driver", MAX_CALL_BYTES)
    calls: queue.SimpleQueue[Call] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                calls.put(channel.receive(Call))
        finally:
            os.killpg(0, signal.SIGKILL)  # the driver is gone: end, with whatever a reward function started

    threading.Thread(target=listen, daemon=True).start()
    host = Host(name, entry)
    while True:
        channel.send(host.answer(calls.get()))


if __name__ == "__main__":
    main(*sys.argv[1:])
