"""Real processes that start quickly, because they fork from one that has imported torch."""

import multiprocessing
import os
import random
import socket
import traceback
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from types import SimpleNamespace

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])

kept = SimpleNamespace()
"""What a function that ran in a `Process` leaves for the next one."""


def start_fresh_interpreters():
    """For tests on a GPU, which a fork cannot use once an import has asked for it."""
    global _context
    _context = multiprocessing.get_context("spawn")


def free_port():
    """Below the range that the kernel hands out, or gloo or UCX could take it before the test does."""
    for port in random.SystemRandom().sample(range(10_000, 32_000), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def free_address():
    return f"127.0.0.1:{free_port()}"


def _serve(pipe, host):
    import torch

    if host:
        host.enter()
    torch.set_num_threads(1)
    while True:
        try:
            function, arguments, keywords = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            pipe.send((True, function(*arguments, **keywords)))
        except BaseException as error:
            error.add_note(traceback.format_exc())
            pipe.send((False, error if isinstance(error, Exception) else AssertionError(str(error))))


class Process:
    """Runs module-level functions, one at a time."""

    def __init__(self, host=None):
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_serve, args=(theirs, host), daemon=True)
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def start(self, function, *arguments, **keywords):
        self._pipe.send((function, arguments, keywords))
        return self

    def finished(self, seconds=0):
        return self._pipe.poll(seconds)

    def result(self, seconds=240):
        assert self.finished(seconds), f"process {self.pid} did not answer"
        succeeded, value = self._pipe.recv()
        if not succeeded:
            raise value
        return value

    def call(self, function, *arguments, **keywords):
        return self.start(function, *arguments, **keywords).result()

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def on_all(processes, function, *arguments, **keywords):
    for process in processes:
        process.start(function, *arguments, **keywords)
    return results(processes)


def results(processes):
    """One failure usually leaves the others waiting, so it is raised as soon as it comes."""
    values = {}
    for _ in range(60_000):
        for process in processes:
            if process not in values and process.finished(0.01 / len(processes)):
                values[process] = process.result()
        if len(values) == len(processes):
            return [values[process] for process in processes]
    raise AssertionError("some processes did not answer")


def _join(rank, size, ip, port):
    import torch.distributed as dist

    from shardwise.weights.distributed import open_store

    store = open_store(ip, port, host=rank == 0, timeout=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120))


@contextmanager
def spawned(hosts):
    with ExitStack() as stack:
        yield [stack.enter_context(Process(host)) for host in hosts]


@contextmanager
def ranks(size, hosts=None):
    """Processes that form a `torch.distributed` group."""
    with spawned(hosts or [None] * size) as processes:
        port = free_port()
        for rank, process in enumerate(processes):
            process.start(_join, rank, size, hosts[0].ip if hosts else "127.0.0.1", port)
        results(processes)
        yield processes


def run_ranks(size, function, *arguments, **keywords):
    with ranks(size) as processes:
        return on_all(processes, function, *arguments, **keywords)
