import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardwise import DeadlineError, InputError, LayoutError, Publisher, Subscriber, SyncError
from tests.support import states
from tests.support.processes import Process, free_address, kept, on_all, results, spawned
from tests.sync.support import during_the_copy, open_publisher, open_subscriber, pull, push, readers, until

MODES = pytest.mark.parametrize("mode", ["staged", "direct"])


class Pair:
    def __init__(self, mode="staged", **options):
        self.source, self.target = torch.zeros(5), torch.full((5,), -1.0)
        self.publisher = Publisher({"w": self.source}, "127.0.0.1:0", mode=mode, **options)
        self.subscriber = Subscriber({"w": self.target}, self.publisher.address, name="engine")

    def push(self, *versions):
        for version in versions:
            self.publisher.reclaim()
            self.source.fill_(version)
            self.publisher.push(version)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.subscriber.close()
        self.publisher.close()


def pull_until(last):
    seen = [pull().version]
    while seen[-1] < last:
        seen.append(pull(seen[-1] + 1).version)
    return seen


@MODES
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_pull_is_never_a_mix_while_pushes_go_on(mode, transport):
    address = free_address()
    with spawned([None] * 4) as processes:
        trainers, engines = processes[:2], processes[2:]
        results([p.start(open_publisher, address, "rows", rank, 2, mode=mode) for rank, p in enumerate(trainers)])
        on_all(engines, open_subscriber, address, transport=transport)
        for engine in engines:
            engine.start(pull_until, 80)
        for version in range(1, 81, 2):
            on_all(trainers, push, version, version + 1)
        assert all(len(seen) > 3 for seen in results(engines))


def test_a_version_exists_once_every_rank_has_pushed_it():
    state = states.make("whole")
    halves = [states.fill(states.make("rows", rank, 2), 1) for rank in (0, 1)]
    with (
        Publisher(halves[0], "127.0.0.1:0", rank=0, world_size=2) as first,
        Publisher(halves[1], first.address, rank=1, world_size=2) as second,
        Subscriber(state, first.address) as subscriber,
    ):
        first.push(1)
        with pytest.raises(DeadlineError, match="version 1 waits for rank 1"):
            subscriber.pull(1, timeout=0.1)
        second.push(1)
        for version in (2, 3, 4):  # a rank that runs ahead never overwrites the newest whole version
            states.fill(halves[0], version)
            first.push(version)
        assert subscriber.pull().version == 1
        assert states.wrong_names(state, 1) == []


def test_exact_gives_that_version_or_fails_before_it_writes():
    with Pair() as pair:
        pair.push(1, 2, 3)
        assert pair.subscriber.pull(2, exact=True).version == 2
        with pytest.raises(SyncError, match="version 1 is no longer there"):
            pair.subscriber.pull(1, exact=True)
        assert (pair.subscriber.version, pair.target[0]) == (2, 2)
        assert pair.subscriber.pull(1).version == 3


def test_a_mismatch_names_both_tensors_and_writes_nothing():
    state = {"b": torch.zeros(2), "a.weight": torch.zeros(2)}
    with Publisher({"b": torch.ones(2), "a.base_layer.weight": torch.ones(2)}, "127.0.0.1:0") as publisher:
        publisher.push(1)
        with Subscriber(state, publisher.address) as subscriber, pytest.raises(LayoutError) as refusal:
            subscriber.pull()
        assert "a.weight (the source has a.base_layer.weight)" in str(refusal.value)
        assert not state["b"].any()
        with Subscriber(state, publisher.address, rename=lambda name: name.replace("a.", "a.base_layer.")) as renamed:
            renamed.pull()
        assert state["a.weight"].all()


@MODES
def test_a_slow_reader_holds_its_lease(mode):
    with Pair(mode) as pair, ThreadPoolExecutor() as threads:
        pair.push(1)
        pushing = []

        def let_the_trainer_run_ahead():
            assert pair.target.tolist() == [1, 1, 1, -1, -1]
            pushing.append(threads.submit(pair.push, 2, 3))
            time.sleep(0.3)
            assert not pushing[0].done()

        during_the_copy(pair.subscriber, let_the_trainer_run_ahead)
        assert pair.subscriber.pull().version == 1
        assert pair.target.tolist() == [1] * 5
        pushing[0].result(30)


@MODES
def test_a_reader_that_is_too_slow_is_told_and_repaired(mode):
    with Pair(mode, lease_seconds=0.05) as pair:
        pair.push(1)
        during_the_copy(pair.subscriber, lambda: pair.push(2, 3))
        with pytest.raises(SyncError, match=r"not whole.*revoked"):
            pair.subscriber.pull()
        assert pair.target.tolist() == [1, 1, 1, 3, 3]  # a real mix
        assert (pair.subscriber.whole, pair.subscriber.version) == (False, None)
        assert pair.subscriber.pull().version == 3
        assert pair.subscriber.whole
        assert (pair.target == 3).all()


def test_a_direct_push_without_reclaim_fails_the_reads_under_way():
    with Pair("direct") as pair:
        pair.push(1)
        during_the_copy(pair.subscriber, lambda: pair.publisher.push(2))
        with pytest.raises(SyncError, match="without calling reclaim"):
            pair.subscriber.pull()


def pull_and_signal_self(number):
    during_the_copy(kept.subscriber, lambda: os.kill(os.getpid(), number))
    pull()


@MODES
@pytest.mark.parametrize(("number", "lease_seconds"), [(signal.SIGKILL, 3600), (signal.SIGSTOP, 0.2)])
def test_a_dead_or_stopped_reader_cannot_stall_the_trainer(mode, number, lease_seconds):
    with Publisher(states.fill(states.make("rows"), 1), "127.0.0.1:0", mode=mode, lease_seconds=lease_seconds) as pub:
        with Process() as engine:
            engine.call(open_subscriber, pub.address)
            engine.start(pull_and_signal_self, number)
            until(lambda: readers(pub)[0].waiting)
            for version in (1, 2, 3):
                pub.reclaim()
                pub.push(version)
        with pytest.raises(DeadlineError, match="0 of 1 readers"):
            pub.wait(1, timeout=0)


def test_reclaim_serves_waiting_pulls_even_if_another_rank_is_late():
    state = states.make("whole")
    halves = [states.fill(states.make("rows", rank, 2), 1) for rank in (0, 1)]
    with (
        Publisher(halves[0], "127.0.0.1:0", mode="direct", rank=0, world_size=2) as first,
        Publisher(halves[1], first.address, mode="direct", rank=1, world_size=2) as second,
        Subscriber(state, first.address) as subscriber,
        ThreadPoolExecutor() as threads,
    ):
        pulling = threads.submit(subscriber.pull, 1)
        until(lambda: readers(first)[0].waiting)
        first.push(1)
        threading.Timer(0.2, second.push, [1]).start()
        first.reclaim()
        states.fill(halves[0], 2)
        assert pulling.result(30).version == 1
        assert states.wrong_names(state, 1) == []
        with pytest.raises(DeadlineError):
            subscriber.pull(1, timeout=0.05)


def test_close_serves_a_waiting_pull():
    for _ in range(20):
        with Pair() as pair, ThreadPoolExecutor() as threads:
            pulling = threads.submit(pair.subscriber.pull, 1)
            until(lambda: readers(pair.publisher)[0].waiting)
            pair.push(1)
            pair.publisher.close()
            assert pulling.result(30).version == 1


@pytest.mark.parametrize("delta", [False, True])
def test_the_same_subscriber_follows_a_restart_on_another_layout_and_an_earlier_version(delta, caplog):
    address, state = free_address(), states.make("fused")
    with Subscriber(state, address, delta=delta) as subscriber:
        for layout, size, versions in (("rows", 2, (8, 9)), ("columns", 3, (5,)), ("whole", 1, (5,))):
            with spawned([None] * size) as trainers:
                results([p.start(open_publisher, address, layout, rank, size) for rank, p in enumerate(trainers)])
                on_all(trainers, push, *versions)
                states.fill(state, 0)
                report = subscriber.pull(versions[-1])
                assert (report.version, report.delta) == (versions[-1], False)
                assert states.wrong_names(state, versions[-1]) == []
    assert "checksums differ" not in caplog.text  # no delta was tried against another life's version


def test_a_publisher_that_dies_during_a_pull_leaves_the_weights_marked():
    address = free_address()
    with Process() as trainer, Subscriber(states.make("whole"), address) as subscriber:
        trainer.call(open_publisher, address)
        trainer.call(push, 1)
        during_the_copy(subscriber, trainer.kill)
        with pytest.raises(SyncError, match="not whole"):
            subscriber.pull()
        assert not subscriber.whole
        with pytest.raises(DeadlineError, match="no publisher answered"):
            subscriber.pull(timeout=0.1)


def test_a_stopped_publisher_is_an_error_and_not_a_hang():
    address = free_address()
    with Process() as trainer, Subscriber(states.make("whole"), address) as subscriber:
        trainer.call(open_publisher, address)
        trainer.call(push, 1)
        subscriber.pull()
        os.kill(trainer.pid, signal.SIGSTOP)
        with pytest.raises(DeadlineError, match="has not answered"):
            subscriber.pull(2, timeout=0.1)
        os.kill(trainer.pid, signal.SIGCONT)
        trainer.call(push, 2)
        assert subscriber.pull(2).version == 2


def test_wait_names_the_readers_that_lag():
    with Pair() as pair:
        pair.push(1)
        pair.subscriber.pull()
        pair.publisher.wait(1)
        pair.push(2)
        with pytest.raises(DeadlineError, match="engine has version 1, 2 not connected"):
            pair.publisher.wait(2, readers=3, timeout=0.05)
        pair.subscriber.pull()
        pair.subscriber.close()
        pair.publisher.wait(2, timeout=0)


def test_a_rank_that_left_cannot_rejoin_the_same_life():
    with Publisher({}, "127.0.0.1:0", rank=0, world_size=2) as first:
        with Publisher({}, first.address, rank=1, world_size=2), pytest.raises(InputError, match="already taken"):
            Publisher({}, first.address, rank=1, world_size=2)
        with pytest.raises(DeadlineError, match="takes no new ranks"):
            Publisher({}, first.address, rank=1, world_size=2, timeout=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pair: pair.publisher.push(1), "must be above 1"),
        (lambda pair: pair.publisher.push(2.5), "whole number"),
        (lambda pair: pair.subscriber.pull(exact=True), "whole number"),
        (lambda pair: pair.subscriber.pull(timeout=None), "number of seconds"),
        (lambda pair: Publisher({}, "7700"), "must look like"),
        (lambda pair: Publisher({}, "127.0.0.1:0", mode="live"), "staged, direct"),
        (lambda pair: Publisher({}, "127.0.0.1:0", dtype=torch.int8), "floating-point"),
        (lambda pair: Publisher({}, "127.0.0.1:0", interface="nowhere0"), "choose from lo"),
        (lambda pair: Subscriber({}, pair.publisher.address, budget="lots"), "not a size"),
        (lambda pair: Subscriber({}, pair.publisher.address, transport="udp"), "auto, shm"),
        (lambda pair: Subscriber({"w": torch.ones(1).expand(5)}, pair.publisher.address), "expanded view"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with Pair() as pair:
        pair.push(1)
        with pytest.raises(InputError, match=message):
            call(pair)


def test_a_rank_that_waits_after_rank_0_has_closed_still_counts_the_reader():
    address, state = free_address(), {"w": torch.ones(2)}
    first = Publisher(state, address, rank=0, world_size=2)
    with Publisher(state, address, rank=1, world_size=2) as late, Subscriber({"w": torch.zeros(2)}, address) as reader:
        with first:
            first.push(1)
            late.push(1)
            reader.pull(1)
            first.wait(1)
        time.sleep(0.2)  # for the catalog to send the reader away
        late.wait(1)
        with pytest.raises(DeadlineError, match="1 of 2 readers hold version 1 when the publisher closed"):
            late.wait(1, readers=2)
