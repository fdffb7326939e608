"""Which versions a sync folder has: whole ones, of one start of the publisher, and no more than readers can need."""

import threading

import pytest
import torch

import shardwise
from shardwise import DeadlineError, InputError, SyncError
from shardwise.weights.store import Store
from shardwise.weights.sync.bucket.history import Histories
from shardwise.weights.sync.watcher import Watcher
from tests.bucket.support import Engine, Ranks, fill, versions_in
from tests.support import states
from tests.support.processes import on_all, ranks


def lone_rank(url, rank, size=2):
    state = states.make("rows", rank, size)
    return state, shardwise.Publisher(state, url, rank=rank, world_size=size, dtype=torch.bfloat16)


def test_a_version_exists_once_every_rank_has_written_it(url):
    publisher, engine = Ranks(url).push(1, ranks=[0]), Engine(url)
    with pytest.raises(DeadlineError, match="none that all ranks have pushed"):
        engine.pull(timeout=0.05)
    threading.Timer(0.1, lambda: publisher.push(1, ranks=[1])).start()
    assert engine.pull(timeout=30).version == 1
    publisher.push(2, 3, ranks=[0]).push(3, ranks=[1])  # rank 1 leaves one out
    assert engine.pull(3).delta
    with pytest.raises(SyncError, match=r"version 2 is not in .* the newest is 3"):
        engine.pull(2, exact=True, timeout=30)
    with pytest.raises(DeadlineError, match=r"for version 4 .* the newest is 3"):
        engine.pull(4)
    assert engine.subscriber.version == 3


def test_a_rank_may_have_gone_before_another_starts(url):
    for rank in (1, 0):
        state, publisher = lone_rank(url, rank)
        with publisher:
            fill(state, 5)
            publisher.push(5)
    assert Engine(url).pull().version == 5


def test_an_exact_pull_can_go_back(url):
    Ranks(url).push(0, 1, 2)
    engine = Engine(url)
    assert [engine.pull(version, exact=True).delta for version in (2, 1, 2, 2)] == [False, False, True, True]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"delta": False}, [[0], [0, 1], [1, 2], [2, 3], [3, 4]]),
        ({"full_every": 3}, [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3], [3, 4]]),
    ],
)
def test_only_what_the_last_two_versions_need_is_kept(bucket, options, kept):
    Store(bucket.url).write("notes/mine", b"stays")
    publisher = Ranks(bucket.url, **options)
    for version, expected in enumerate(kept):
        publisher.push(version)
        assert versions_in(bucket.url) == expected
    assert [Engine(bucket.url).pull(version, exact=True).version for version in (3, 4)] == [3, 4]
    assert Store(bucket.url).read("notes/mine") == b"stays"
    assert len(Store(bucket.url).objects()) == 1 + 3 + 2 * 5  # that, the life and its seats, and two versions


def test_a_pull_that_loses_its_version_takes_a_newer_one_unless_it_is_exact(url, monkeypatch):
    publisher, engine, roots = Ranks(url, delta=False).push(0), Engine(url), Histories.roots
    pending = [(1, 2)]

    def overtaken(histories, stamp):
        if pending:
            publisher.push(*pending.pop())
        return roots(histories, stamp)

    monkeypatch.setattr(Histories, "roots", overtaken)
    assert engine.pull(timeout=30).version == 2
    publisher.push(3)
    pending.append((4, 5))
    with pytest.raises(SyncError, match="version 3 is not in"):
        engine.pull(3, exact=True)
    assert engine.subscriber.version == 2


def test_a_restart_may_go_back_and_is_never_mixed_with_the_start_before(url):
    old, engine = Ranks(url).push(1, 2).push(3, ranks=[0]), Engine(url)
    engine.pull()
    new = Ranks(url).push(3, ranks=[1], values=7)
    assert engine.pull().version == 2
    with pytest.raises(SyncError, match="rank 1 has lost its place"):
        old.push(3, ranks=[1])
    new.push(3, ranks=[0], values=7)
    assert engine.pull(values=7).version == 3
    Ranks(url, 3, "columns").push(1, values=9)
    assert (engine.pull(values=9).version, versions_in(url)) == (1, [1])
    assert {name[:6] for name in Store(url).objects()} == {"life-3"}


def test_a_folder_that_was_emptied_starts_afresh(url):
    old, engine = Ranks(url).push(0), Engine(url)
    engine.pull()
    Store(url).delete_folder("")
    Ranks(url).push(0, values=5).push(1, values=6)
    assert not engine.pull(values=6).delta
    with pytest.raises(SyncError, match="or the folder was deleted"):
        old.push(1)


def test_a_rank_leaves_the_seat_that_an_earlier_start_never_took(url):
    state, publisher = lone_rank(url, 0)
    publisher.push(1)
    for state, publisher in [lone_rank(url, 1), lone_rank(url, 0)]:
        fill(state, 1)
        publisher.push(1)
    assert Engine(url).pull().version == 1


def push_from_the_group(url, only_rank=None):
    rank = torch.distributed.get_rank()
    if only_rank in (None, rank):
        shardwise.Publisher(fill(states.make("rows", rank, 2), 1), url, dtype=torch.bfloat16).push(1)


def test_ranks_of_two_process_groups_never_make_a_version_together(url):
    with ranks(2) as first, ranks(2) as second:
        on_all(first, push_from_the_group, url, 0)
        on_all(second, push_from_the_group, url, 1)
        with pytest.raises(DeadlineError):
            Engine(url).pull()
        on_all(second, push_from_the_group, url, 0)
    assert Engine(url).pull().version == 1


def test_a_reader_of_a_publishers_own_address_never_gets_anothers_weights(url):
    state, first = lone_rank(url, 0)
    other_state, second = lone_rank(first.own_address, 1)
    for each, publisher in [(state, first), (other_state, second)]:
        fill(each, 1)
        publisher.push(1)
    engine = Engine(first.own_address)
    assert (engine.pull().version, first.address, second.own_address) == (1, url, first.own_address)
    Ranks(url).push(2)
    with pytest.raises(SyncError, match="another publisher has taken over"):
        engine.pull(2, timeout=30)
    with pytest.raises(SyncError, match="has no place for rank 1"):
        lone_rank(first.own_address, 1)


def test_a_watcher_sees_new_versions_and_restarts(url):
    watcher = Watcher(url, "watcher")
    assert watcher.newest(0) is None
    Ranks(url).push(4)
    seen = watcher.newest(0)
    assert (seen.version, watcher.newest(0, seen)) == (4, None)
    Ranks(url).push(2)
    assert watcher.newest(0, seen).version == 2
    watcher.close()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda url: Ranks(url, mode="direct", dtype=None), 'mode="direct" needs a connection'),
        (lambda url: Ranks(url).publishers[0].wait(0), r"wait\(\) needs a connection"),
        (lambda url: Engine(url, relay=True), "relay=True needs a connection"),
        (lambda url: Engine(url, transport="tcp"), 'transport="tcp" needs a connection'),
        (lambda url: Ranks(url, full_every=0), "full_every must be a whole number, 1 or more"),
        (lambda url: Ranks(url).push(2, 2), "must be above 2"),
        (lambda url: Engine(url.replace("file", "ftp", 1)), "must start with one of s3://"),
    ],
)
def test_what_a_store_cannot_do_is_refused(url, use, message):
    with pytest.raises(InputError, match=message):
        use(url)


def test_a_closed_publisher_pushes_nothing(url):
    publisher = Ranks(url).push(0)
    publisher.close()
    with pytest.raises(InputError, match="closed"):
        publisher.push(1)
