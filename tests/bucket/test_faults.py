"""A store that misbehaves gives a whole version or a clear error, and the next try recovers."""

import itertools
import os
import signal
from concurrent.futures import Future
from functools import partial

import pytest

from shardwise import DeadlineError, SyncError
from shardwise.weights.store import Store
from shardwise.weights.sync.bucket import folder, rebuild
from tests.bucket.kills import Witness, fork_writer, was_killed
from tests.bucket.support import Engine, Ranks, versions_in, wrong_names
from tests.support.processes import Process
from tests.support.store import SECRET

LARGE = {"w": (1500, 1000)}  # more than a pull reads before its first write


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(folder, "_LEAST_PATIENCE", 0.4)


@pytest.mark.parametrize("kind", ["503", "reset", "lost"])
def test_passing_faults_of_every_request_are_ridden_out(faulty_bucket, kind):
    url, proxy = faulty_bucket.url, faulty_bucket.proxy
    for pattern in ("PUT .*life-1$", "PUT .*seats", r"PUT .*\.tiles", r"PUT .*\.index", "PUT .*version", "POST"):
        proxy.inject(kind, pattern, times=1)
    publisher, engine = Ranks(url, full_every=2, timeout=10).push(0), Engine(url)
    for version in (1, 2, 3):
        publisher.push(version)
        for pattern in ("list-type", "GET .*version", r"GET .*\.index", r"GET .*\.tiles"):
            proxy.inject(kind, pattern, times=1)
        assert engine.pull(timeout=10).version == version
    assert versions_in(url) == [2, 3]


@pytest.mark.parametrize("pattern", ["version", r"\.index", r"\.tiles"])
def test_a_bit_that_flips_on_the_way_is_read_again(faulty_bucket, pattern):
    Ranks(faulty_bucket.url).push(0, 1)
    faulty_bucket.proxy.inject("flip", f"GET .*{pattern}", times=1)
    assert Engine(faulty_bucket.url).pull().version == 1


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(
    ("kind", "error", "message"),
    [
        ("503", SyncError, "503"),
        ("expired", SyncError, "ExpiredToken"),
        ("reset", SyncError, "cannot read s3://"),
        ("slow", DeadlineError, "cannot read s3://"),
        ("flip", SyncError, "is damaged"),
    ],
)
def test_a_lasting_fault_of_a_delta_leaves_the_old_version(faulty_bucket, kind, error, message):
    publisher, engine = Ranks(faulty_bucket.url, 1, timeout=10).push(0), Engine(faulty_bucket.url)
    engine.pull(timeout=10)
    publisher.push(1)
    if kind == "reset":  # each resumed reply would bring half of the rest, and so get there in the end
        faulty_bucket.proxy.inject(kind, r"GET .*\.tiles", times=1)
        kind = "lost"
    faulty_bucket.proxy.inject(kind, r"GET .*\.tiles", seconds=3 if kind == "slow" else 0)
    with pytest.raises(error, match=message) as raised:
        engine.pull()
    assert SECRET not in str(raised.value)
    assert engine.subscriber.version == 0 and wrong_names(engine.state, 0) == []
    faulty_bucket.proxy.heal()
    assert engine.pull(timeout=10).delta


def test_credentials_that_expire_in_the_middle_of_a_pull_leave_it_not_whole(faulty_bucket):
    Ranks(faulty_bucket.url, 1, shapes=LARGE).push(0)
    engine = Engine(faulty_bucket.url, shapes=LARGE)
    faulty_bucket.proxy.inject("expired", r"GET .*\.tiles", after=1)
    with pytest.raises(SyncError, match=r"not whole until the next: .*ExpiredToken"):
        engine.pull()
    assert not engine.subscriber.whole
    faulty_bucket.proxy.heal()
    assert engine.pull().version == 0


def test_renewed_credentials_are_taken_up(bucket, monkeypatch):
    Ranks(bucket.url).push(0)
    engine = Engine(bucket.url)
    with monkeypatch.context() as stale:
        stale.setenv("AWS_SECRET_ACCESS_KEY", "no-longer-valid")
        with pytest.raises(SyncError, match="403"):
            engine.pull()
    assert engine.pull().version == 0


@pytest.mark.parametrize("damage", ["flipped", "truncated", "missing"])
@pytest.mark.parametrize("part", ["0/rank-1-from-0.index", "1/rank-0-from-0.index", ".version-1", "0/tiles", "1/tiles"])
def test_a_damaged_object_is_named_and_the_next_full_version_heals(bucket, part, damage):
    publisher, store = Ranks(bucket.url, full_every=2).push(0, 1), Store(bucket.url)
    version, _, ending = part.rpartition("/")
    name = next(name for name in store.objects() if name.endswith(ending) and (not version or f"/{version}/" in name))
    content = bytearray(store.read(name))
    content[len(content) // 2] ^= 4
    if damage == "missing":
        store.delete([name])
    else:
        store.write(name, content if damage == "flipped" else content[:-9])
    engine = Engine(bucket.url)
    if (part, damage) == (".version-1", "missing"):
        assert engine.pull().version == 0
    else:
        with pytest.raises(SyncError, match=f"{name}.* is (damaged|truncated|missing)"):
            engine.pull()
    publisher.push(2)
    assert engine.pull().version == 2


@pytest.mark.parametrize("pattern", ["list-type", r"PUT .*\.tiles", r"PUT .*\.index", "PUT .*version"])
def test_a_push_that_fails_can_be_repeated_with_other_weights(faulty_bucket, pattern):
    publisher, engine = Ranks(faulty_bucket.url).push(0).push(1, ranks=[0], values=2), Engine(faulty_bucket.url)
    faulty_bucket.proxy.inject("expired", pattern)
    with pytest.raises(SyncError, match="ExpiredToken"):
        publisher.push(1, ranks=[1])
    faulty_bucket.proxy.heal()
    assert engine.pull().version == 0
    publisher.push(1, ranks=[1], values=2)
    assert engine.pull(values=2).version == 1
    publisher.push(3)
    assert engine.pull().delta


def test_a_deletion_that_fails_is_a_warning_and_is_made_up_for(faulty_bucket, caplog):
    faulty_bucket.proxy.inject("expired", "POST|DELETE")
    publisher = Ranks(faulty_bucket.url, delta=False).push(0, 1, 2)
    assert "version 2 is published, but older ones stay" in caplog.text
    faulty_bucket.proxy.heal()
    publisher.push(3)
    assert versions_in(faulty_bucket.url) == [2, 3]


def test_a_writer_that_is_killed_at_any_request_tears_nothing(faulty_bucket):
    """Each writer dies one write or deletion later than the one before, until one gets through."""
    url, proxy, follower = faulty_bucket.url, faulty_bucket.proxy, Witness(faulty_bucket.url, 8)
    left = []
    with Process() as parent:
        fork = partial(parent.call, fork_writer, url, faulty_bucket.environment, 8)
        assert not parent.call(was_killed, fork(0, [9]))
        for start in itertools.count(1):
            pid = Future()
            proxy.inject(lambda pid=pid: os.kill(pid.result(), signal.SIGKILL), "PUT|POST|DELETE", times=1, after=start)
            pid.set_result(fork(start, range(5)))
            killed = parent.call(was_killed, pid.result())
            proxy.heal()
            left.append(follower.newest())
            if not killed:
                break
    assert left == sorted(left) and {version for _, version in left} == {9, 0, 1, 2, 3, 4}
    assert Witness(url, 8).newest() == (start, 4) and versions_in(url) == [3, 4]


def test_the_failure_of_a_download_thread_reaches_the_pull(url, monkeypatch):
    Ranks(url).push(0)
    monkeypatch.setattr(rebuild, "_copy", lambda *_: {}["on purpose"])
    engine = Engine(url)
    with pytest.raises(KeyError, match="on purpose"):
        engine.pull()
    assert not engine.subscriber.whole
