"""A dead peer is not taken for a live one, nor a passing fault for a lasting one."""

import contextlib
import errno
import os
import resource
import signal
import socket
import threading
import time

import psutil
import pytest
import torch

from shardwise import DeadlineError, Publisher, Subscriber, SyncError
from shardwise.base import threads
from shardwise.weights.sync import catalog, membership
from shardwise.weights.transport import address as addresses
from shardwise.weights.transport import connect, shm, tcp
from tests.support import states
from tests.support.processes import Process, free_address, free_port, kept, on_all, results, spawned
from tests.sync.support import forked_child, open_publisher, open_subscriber, pull, push, readers, until
from tests.sync.test_versions import Pair


def serving_threads():
    return sum(thread.name == "shardwise-serve" for thread in threading.enumerate())


def broken(*_, **__):
    raise KeyError("on purpose")


# Dead peers


def test_a_reader_that_is_killed_while_it_waits_is_not_counted_and_leaves_nothing():
    with Publisher(states.fill(states.make("rows"), 1), "127.0.0.1:0") as publisher:
        publisher.push(1)
        for asks_at_once in (True, False):
            before = serving_threads()
            with Process() as engine:
                engine.call(open_subscriber, publisher.address, name="engine")
                engine.call(pull, 1)
                engine.start(pull, 2, timeout=3600)
                until(lambda: readers(publisher)[0].waiting)
            if asks_at_once:
                with pytest.raises(DeadlineError, match="0 of 1 readers"):
                    publisher.wait(1, timeout=0)
            until(lambda before=before: not readers(publisher) and serving_threads() <= before, 5)
        with Subscriber(states.make("whole"), publisher.address, name="engine") as namesake:
            namesake.pull()
            with pytest.raises(DeadlineError, match="1 of 2 readers"):
                publisher.wait(1, readers=2, timeout=0)


def test_a_reader_that_is_back_before_its_old_connection_ends_counts_once():
    with Pair() as pair:
        pair.push(1)
        pair.subscriber.pull()
        session = pair.subscriber._feed._session
        with contextlib.closing(session._channel):  # the catalog has not noticed
            session._channel = None
            pair.subscriber.pull()
            with pytest.raises(DeadlineError, match="1 of 2 readers"):
                pair.publisher.wait(1, readers=2, timeout=0)


def wait_for_ever():
    kept.publisher.wait(1, timeout=3600)


def test_a_rank_that_is_killed_while_it_waits_has_left():
    with Publisher(states.make("rows", 0, 2), "127.0.0.1:0", rank=0, world_size=2) as first:
        with Process() as second:
            second.call(open_publisher, first.address, "rows", 1, 2)
            second.call(push, 1)
            first.push(1)
            second.start(wait_for_ever)
            time.sleep(0.3)
        until(lambda: first._catalog._ledger._left == {1}, 5)


def test_a_forked_child_keeps_neither_the_port_nor_the_readers():
    address = free_address()
    with Process() as trainer, Subscriber(states.make("whole"), address) as subscriber:
        trainer.call(open_publisher, address)
        trainer.call(push, 7)
        subscriber.pull()
        with forked_child(trainer):
            trainer.call(push, 8)
            assert subscriber.pull(8).version == 8
            trainer.kill()
            with Publisher(states.make("rows"), address) as restarted:
                restarted.push(1)
                assert subscriber.pull(timeout=5).version == 1


def test_a_forked_child_does_not_keep_a_killed_reader_alive():
    with Publisher(states.fill(states.make("rows"), 1), "127.0.0.1:0") as publisher, Process() as engine:
        publisher.push(1)
        engine.call(open_subscriber, publisher.address)
        engine.call(pull)
        with forked_child(engine):
            engine.kill()
            with pytest.raises(DeadlineError, match="0 of 1 readers"):
                publisher.wait(1, timeout=0)


def in_a_child(work):
    if not (pid := os.fork()):
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


def let_children_meddle():
    def write():
        assert pair.source.tolist() == [version] * 5
        pair.source.fill_(-7)
        assert pair.source.tolist() == [-7] * 5

    def close():
        pair.subscriber.close()
        pair.publisher.close()

    with Pair("direct") as pair:
        pair.push(version := 1)
        in_a_child(write)
        in_a_child(close)
        pair.subscriber.pull(1, timeout=2)
        assert pair.target.tolist() == [1] * 5
        pair.push(version := 2)
    in_a_child(write)
    return pair.source.tolist()


def test_a_forked_child_cannot_change_the_weights_or_close_the_parent():
    with Process() as process:
        assert process.call(let_children_meddle) == [2] * 5


# Passing faults


def give_up_after_two_seconds():
    connect._KEEPALIVE = {socket.TCP_KEEPIDLE: 1, socket.TCP_KEEPINTVL: 1, socket.TCP_KEEPCNT: 1}
    connect._UNACKNOWLEDGED_SECONDS = 2


def ranks_that_left():
    return set(kept.publisher._catalog._ledger._left)


def has_hung_up():
    return kept.publisher._membership._channel.hung_up()


def test_ranks_outlast_a_link_that_is_down_until_their_connections_end(hosts):
    address = f"{hosts[0].ip}:{free_port()}"
    with spawned([hosts[0], hosts[1], hosts[2]]) as (first, second, engine):
        on_all([first, second, engine], give_up_after_two_seconds)
        results([p.start(open_publisher, address, "rows", rank, 2) for rank, p in enumerate((first, second))])
        engine.call(open_subscriber, address)
        on_all([first, second], push, 1)
        engine.call(pull, 1)
        on_all([first, second], push, 2)
        hosts[1].set_link("down")
        try:
            until(lambda: first.call(ranks_that_left) == {1} and second.call(has_hung_up))
            time.sleep(1)  # for the reader's connections to end too
        finally:
            hosts[1].set_link("up")
        assert engine.call(pull, 2, timeout=20).version == 2  # though rank 1 has called nothing
        on_all([first, second], push, 3)
        assert engine.call(pull, 3).version == 3


@pytest.mark.parametrize("mode", ["staged", "direct"])
@pytest.mark.parametrize("lost_before", [True, False], ids=["request lost", "reply lost"])
def test_a_push_outlasts_the_loss_of_each_of_its_messages(mode, lost_before, monkeypatch):
    answer, fresh = catalog.Catalog._for_rank, [True]

    def every_other_time(self, rank, request):
        fresh[0] = not fresh[0]
        if fresh[0] or not lost_before:
            reply = answer(self, rank, request)
        if not fresh[0]:
            raise connect.ConnectionLostError
        return reply

    with Pair(mode) as pair, monkeypatch.context() as patch:
        patch.setattr(catalog.Catalog, "_for_rank", every_other_time)
        for version in (1, 2, 3, 4):
            pair.push(version)
            assert (pair.subscriber.pull(timeout=0).version, pair.target.tolist()) == (version, [version] * 5)
            if mode == "staged" and version > 1:
                pair.subscriber.pull(version - 1, exact=True, timeout=0)
                assert pair.target.tolist() == [version - 1] * 5


def test_a_version_that_was_reclaimed_does_not_come_back_with_its_rank():
    with Pair("direct") as pair:
        pair.push(1)
        pair.publisher.reclaim()
        pair.publisher._membership._channel.interrupt()
        pair.publisher.wait(0, readers=0)
        with pytest.raises(DeadlineError, match="no version is published"):
            pair.subscriber.pull(timeout=0)


def test_a_rank_outlasts_a_rank_0_that_was_stopped_but_never_joins_its_successor():
    address = free_address()
    with Process() as first:
        first.call(open_publisher, address, "rows", 0, 2)
        with Publisher(states.make("rows", 1, 2), address, rank=1, world_size=2, timeout=0.1) as second:
            os.kill(first.pid, signal.SIGSTOP)
            until(lambda: psutil.Process(first.pid).status() == psutil.STATUS_STOPPED)
            with pytest.raises(DeadlineError, match="has not answered"):
                second.push(1)
            os.kill(first.pid, signal.SIGCONT)
            second.push(1)
            first.kill()
            with pytest.raises(SyncError, match=r"lost its publisher.*refused"):
                second.push(2)
            with Publisher({}, address, rank=0, world_size=2), pytest.raises(SyncError, match="not the one"):
                second.push(2)


def test_a_listener_outlasts_a_thread_that_cannot_be_started(monkeypatch):
    start, refusals = threads.start, [RuntimeError("can't start new thread")]

    def scarce(name, *arguments, **options):
        if name == "serve" and refusals:
            raise refusals.pop()
        return start(name, *arguments, **options)

    with Publisher({"w": torch.ones(2)}, "127.0.0.1:0") as publisher:
        publisher.push(1)
        monkeypatch.setattr(threads, "start", scarce)
        with Subscriber({"w": torch.zeros(2)}, publisher.address) as subscriber:
            assert (subscriber.pull(timeout=5).version, refusals) == (1, [])


def pull_with_few_descriptors(address):
    """The errors of pulls that may open one more file each time, until one works."""
    open_subscriber(address, transport="shm")
    addresses.host_id.cache_clear()
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    hoard, errors = [], []
    with contextlib.suppress(OSError):
        while True:
            hoard.append(os.dup(0))
    while True:
        try:
            kept.subscriber.pull()
        except SyncError as error:
            errors.append(str(error))
            os.close(hoard.pop())
        else:
            return errors


def test_a_pull_with_no_descriptors_left_says_so_and_works_later():
    with Publisher(states.make("rows"), "127.0.0.1:0") as publisher, Process() as engine:
        publisher.push(1)
        errors = engine.call(pull_with_few_descriptors, publisher.address)
    assert len(errors) > 1
    assert all(os.strerror(errno.EMFILE) in error for error in errors), errors


# Threads that fail


@pytest.mark.parametrize("service", ["catalog", "weights"])
def test_the_failure_of_an_accepting_thread_reaches_the_next_push(monkeypatch, service):
    with Pair() as pair:
        pair.push(1)
        listener = pair.publisher._catalog._listener if service == "catalog" else pair.publisher._server._listeners[0]
        monkeypatch.setattr(connect.Listener, "_start_serving", broken)
        with socket.create_connection(("127.0.0.1", listener.port), 5):
            until(lambda: listener.failures.first)
        with pytest.raises(SyncError, match=r"(?s)'accept' failed.*on purpose"):
            pair.push(2)


def test_the_failure_of_a_serving_thread_reaches_its_peer(monkeypatch):
    monkeypatch.setattr(shm, "serve_map", broken)
    with Publisher({"w": torch.ones(2)}, "127.0.0.1:0") as publisher:
        publisher.push(1)
        subscriber = Subscriber({"w": torch.zeros(2)}, publisher.address, transport="shm")
        with subscriber, pytest.raises(SyncError, match="failed with KeyError: 'on purpose'"):
            subscriber.pull()


def test_the_failure_of_a_lane_reaches_the_pull(monkeypatch):
    monkeypatch.setattr(tcp.TcpLink, "run", broken)
    with Publisher({"w": torch.ones(2)}, "127.0.0.1:0") as publisher:
        publisher.push(1)
        subscriber = Subscriber({"w": torch.zeros(2)}, publisher.address, transport="tcp")
        with subscriber, pytest.raises(KeyError, match="on purpose"):
            subscriber.pull()


def test_the_failure_of_the_rejoining_thread_reaches_the_next_push(monkeypatch):
    monkeypatch.setattr(membership, "_LOOK_SECONDS", 0.01)
    with Pair() as pair:
        monkeypatch.setattr(membership.Membership, "_connect", broken)
        pair.publisher._membership._channel.interrupt()
        until(lambda: pair.publisher._membership._failures.first)
        with pytest.raises(SyncError, match=r"(?s)'rejoin' failed.*on purpose"):
            pair.push(1)


def test_the_failure_of_a_lingering_catalog_is_logged(monkeypatch, caplog):
    """Its publisher has closed, so nobody is left to wait for it."""
    monkeypatch.setattr(catalog.Catalog, "_linger", broken)
    first = Publisher({}, "127.0.0.1:0", rank=0, world_size=2)
    with Publisher({}, first.address, rank=1, world_size=2):
        first.close()
        until(lambda: "'linger' failed" in caplog.text)
