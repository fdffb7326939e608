"""Publishers and subscribers that live in a test's other processes."""

import time

import shardwise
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


def during_the_copy(subscriber, action):
    """Run `action` in the next pull, while the lease is held and the weights are half written."""
    release = subscriber._session.release

    def late(outcome):
        subscriber._session.release = release
        action()
        return release(outcome)

    subscriber._session.release = late


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def readers(publisher):
    return list(publisher._catalog._ledger._readers)
