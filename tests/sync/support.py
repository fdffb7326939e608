"""Publishers and subscribers that live in a test's other processes."""

import contextlib
import os
import time

import psutil

import shardwise
from shardwise.weights.transport.protocol import Task
from tests.support import states
from tests.support.processes import kept


def open_publisher(address, layout="rows", rank=0, world_size=1, shapes=states.SHAPES, **options):
    kept.state = states.make(layout, rank, world_size, shapes=shapes)
    kept.publisher = shardwise.Publisher(kept.state, address, rank=rank, world_size=world_size, **options)


def push(*versions):
    for version in versions:
        kept.publisher.reclaim()
        states.fill(kept.state, version)
        kept.publisher.push(version)


def open_subscriber(address, layout="columns", rank=0, ranks=1, shapes=states.SHAPES, **options):
    kept.state = states.make(layout, rank, ranks, shapes=shapes)
    kept.subscriber = shardwise.Subscriber(kept.state, address, **options)


def pull(version=None, **options):
    report = kept.subscriber.pull(version, **options)
    assert states.wrong_names(kept.state, report.version) == []
    return report


class _InHalves:
    """A link that copies half of each read, runs what is `pending`, and then copies the rest."""

    def __init__(self, link, pending):
        self._link, self._pending = link, pending

    def __getattr__(self, name):
        return getattr(self._link, name)

    def prepare(self, reads):
        parts = [list(read.split(-(-read.box.numel // 2))) for read in reads]
        first = self._link.prepare([each[0] for each in parts])
        rest = self._link.prepare([part for each in parts for part in each[1:]])

        def run(snapshot):
            nbytes = sum(task.run(snapshot) for task in first)
            while self._pending:
                self._pending.pop()()
            return nbytes + sum(task.run(snapshot) for task in rest)

        return [Task(None, run)]


def during_the_copy(subscriber, action):
    """Run `action` in the next pull, while the lease is held and the weights are half written."""
    filler_for, pending = subscriber._feed._filler_for, [action]

    def once(lease):
        del subscriber._feed._filler_for
        filler = filler_for(lease)
        opener = filler._opener
        filler._opener = lambda holder, reader: _InHalves(opener(holder, reader), pending)
        return filler

    subscriber._feed._filler_for = once


@contextlib.contextmanager
def forked_child(process):
    """A child of `process` that does nothing and outlives it, as a `DataLoader`'s worker can."""
    child = psutil.Process(process.call(fork_and_sleep))
    try:
        yield
    finally:
        child.kill()


def fork_and_sleep():
    started, tell = os.pipe()
    if not (pid := os.fork()):
        os.write(tell, b"!")
        time.sleep(120)
        os._exit(0)
    os.read(started, 1)
    return pid


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def readers(publisher):
    return list(publisher._catalog._ledger._readers)
