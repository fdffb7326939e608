"""What a reader gets from a sync folder, and what it costs."""

import math
import shutil
from pathlib import Path

import pytest
import torch

import shardwise
from shardwise.weights.layout.dtypes import DTYPES
from shardwise.weights.store import Store
from shardwise.weights.sync.bucket import records
from shardwise.weights.sync.bucket.records import VersionRecord
from shardwise.weights.sync.bucket.update import Update
from shardwise.weights.transport.changes import bits_of
from tests.bucket.support import Engine, Ranks, wrong_names
from tests.support import states
from tests.support.memory import resident_rise
from tests.support.processes import Process
from tests.sync.test_changes import changed, noise

LAYERS = {f"layers.{layer}.{name}": (256, 512) for layer in range(6) for name in ("up", "down")}


@pytest.mark.parametrize("source", ["rows", "columns", "interleaved", "whole"])
@pytest.mark.parametrize("target", ["rows", "columns", "fused", "interleaved"])
def test_any_layout_follows_by_deltas_and_joins_after_the_publisher_has_gone(url, source, target):
    ranks, engine = Ranks(url, 3, source).push(0), Engine(url, target, 1, 2)
    full = engine.pull()
    assert (full.version, full.delta, full.verified, full.transport) == (0, False, True, "store")
    for versions in ([1], [2, 3, 4]):
        ranks.push(*versions)
        report = engine.pull(versions[-1])
        assert report.delta and 0 < report.bytes < full.bytes / 20
    ranks.close()
    assert Engine(url, target, 0, 2).pull().version == 4


def test_through_a_real_server_with_a_write_in_several_parts(bucket):
    shapes = {"embedding": (2500, 1100), **states.SHAPES}
    ranks, engine = Ranks(bucket.url, 1, shapes=shapes, budget="8MiB").push(0), Engine(bucket.url, shapes=shapes)
    assert engine.pull().bytes == engine.nbytes > 5 << 20
    ranks.push(1)
    assert engine.pull().delta


def test_every_dtype_is_exact_with_its_nans(url):
    source = {name: noise(6000, getattr(torch, name), 0).view(60, 100) for name in DTYPES}
    target = {name: torch.empty(100, 60, dtype=each.dtype).t() for name, each in source.items()}
    with shardwise.Publisher(source, url, delta=True) as publisher, shardwise.Subscriber(target, url) as subscriber:
        for version, share in enumerate([0, 0.01, 1, 0, 0.1]):
            for each in source.values():
                bits_of(each).view(-1).copy_(bits_of(changed(each.view(-1), share, 2 * version + 1)))
            publisher.push(version)
            report = subscriber.pull(version)
            assert [name for name in source if not torch.equal(bits_of(source[name]), bits_of(target[name]))] == []
            assert report.delta == (version > 0)
            assert report.bytes <= sum(each.nbytes for each in source.values())


@pytest.mark.parametrize(
    ("staged", "held", "delta"),
    [
        (torch.bfloat16, torch.float32, True),
        (torch.float32, torch.bfloat16, False),
        (torch.bfloat16, torch.half, False),
    ],
)
def test_a_wider_reader_takes_deltas_and_a_narrower_one_rebuilds(url, staged, held, delta):
    source = {"w": torch.randn(300, 200).to(staged)}
    target = {"w": torch.zeros(300, 200, dtype=held)}
    with shardwise.Publisher(source, url, delta=True) as publisher, shardwise.Subscriber(target, url) as subscriber:
        for version in range(3):
            source["w"][::7, version::9] *= -1.5
            publisher.push(version)
            report = subscriber.pull(version)
            assert torch.equal(target["w"], source["w"].to(held))
    assert report.delta == delta


def test_a_wider_reader_recovers_from_a_nan_whose_bits_it_cannot_tell(url):
    source, target = {"w": torch.ones(500, dtype=torch.bfloat16)}, {"w": torch.zeros(500)}
    with shardwise.Publisher(source, url, delta=True) as publisher, shardwise.Subscriber(target, url) as subscriber:
        for version, bits in enumerate([0x3F81, 0x7FA5, 0x4000]):
            bits_of(source["w"])[3] = bits
            publisher.push(version)
            subscriber.pull(version)
            assert math.isnan(target["w"][3]) == (version == 1)
    assert torch.equal(target["w"], source["w"].float())


def test_a_reader_that_cannot_be_filled_is_refused_untouched(url):
    Ranks(url).push(0)
    with pytest.raises(shardwise.LayoutError, match="rounded to bfloat16"):
        Engine(url, dtype=torch.float32).pull()
    target = {"norm": torch.zeros(7, dtype=torch.bfloat16), "lagre": torch.zeros(3)}
    with pytest.raises(shardwise.LayoutError, match=r"lagre \(the source has large\)"):
        shardwise.Subscriber(target, url).pull()
    assert not target["norm"].any()


def test_renamed_and_tied_tensors(url):
    weight = torch.randn(40, 30)
    shardwise.Publisher({"a.embed": weight, "a.head": weight}, url, rename=lambda name: name[2:]).push(1)
    target = {"HEAD": torch.zeros(40, 30), "cache": torch.zeros(2)}
    shardwise.Subscriber(target, url, rename={"HEAD": "head"}.get).pull()
    assert torch.equal(target["HEAD"], weight)


def test_block_scaled_targets_equal_those_over_a_connection(url):
    source = {"w": torch.randn(300, 260).bfloat16(), "norm": torch.randn(9).bfloat16()}

    def subscriber_at(address):
        weight = shardwise.Shard(torch.zeros(150, 260, dtype=torch.float8_e4m3fn), (300, 260), (100, 0))
        state = {"w": shardwise.BlockScaled(weight, torch.zeros(3, 5), (64, 64)), "norm": torch.zeros(9)}
        return state, shardwise.Subscriber(state, address, budget="256KiB")

    with shardwise.Publisher(source, url, delta=True) as stored, shardwise.Publisher(source, "127.0.0.1:0") as live:
        (ours, from_store), (theirs, from_live) = subscriber_at(url), subscriber_at(live.address)
        for version in range(3):
            source["w"][::5, ::11] *= 2
            stored.push(version)
            live.push(version)
            from_store.fetch(version)
            from_store.pull(version)
            from_live.pull(version)
            assert torch.equal(bits_of(ours["w"].weight.tensor), bits_of(theirs["w"].weight.tensor))
            assert torch.equal(ours["w"].scale, theirs["w"].scale) and torch.equal(ours["norm"], theirs["norm"])
        from_live.close()


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_a_reader_fetches_only_the_tiles_that_it_overlaps(url, layout):
    ranks = Ranks(url, shapes=LAYERS).push(0)
    part, whole = Engine(url, layout, 1, 2, shapes=LAYERS), Engine(url, "whole", shapes=LAYERS)
    assert part.pull().bytes == part.nbytes == whole.pull().bytes / 2
    ranks.push(1)
    assert 0.45 < part.pull().bytes / whole.pull().bytes < 0.55


def test_requests_do_not_grow_with_tensors(url):
    counts = []
    for tensors in (4, 400):
        shapes = {f"experts.{number}.w": (1600 // tensors, 128) for number in range(tensors)}
        ranks, engine = Ranks(f"{url}/{tensors}", 1, shapes=shapes), Engine(f"{url}/{tensors}", shapes=shapes)
        with engine.counting() as requests:
            for version in (0, 1):
                ranks.push(version)
                engine.pull()
            counts.append((ranks.publishers[0]._writer._folder.store.counts.requests, requests()))
    assert counts[0] == counts[1] and counts[0][1] == 8


def test_after_a_fetch_the_weights_are_as_they_were_and_the_pull_asks_for_nothing(url):
    ranks, engine = Ranks(url, full_every=2).push(0), Engine(url)
    engine.pull()
    for version in (1, 2):  # a delta, and a full version
        ranks.push(version)
        assert engine.subscriber.fetch(version, timeout=0) == version
        assert wrong_names(engine.state, version - 1) == [] and engine.subscriber.version == version - 1
        with engine.counting() as requests:
            assert engine.pull(version, exact=True).bytes > 0
            assert requests() == 0


def test_what_was_fetched_gives_way_to_a_newer_version_or_a_restart(url):
    ranks, engine = Ranks(url).push(0), Engine(url)
    engine.pull()
    ranks.push(1)
    engine.subscriber.fetch()
    ranks.push(2)
    assert engine.pull().version == 2
    engine.subscriber.fetch(2, exact=True)
    Ranks(url).push(2, values=5)
    engine.subscriber.fetch(2, exact=True)
    engine.pull(2, exact=True, values=5)


@pytest.mark.parametrize("fetched", [False, True])
@pytest.mark.parametrize("name", ["large", "norm"])
def test_weights_that_were_changed_between_pulls_are_repaired(url, name, fetched, caplog):
    ranks, engine = Ranks(url).push(0), Engine(url)
    engine.pull()
    ranks.push(1)
    if fetched:
        engine.subscriber.fetch()
    engine.state[name][0].tensor.view(-1)[4] *= -1
    assert not engine.pull().delta
    assert name in caplog.text
    ranks.push(2)
    assert engine.pull().delta


def test_weights_that_moved_are_followed_on_both_sides(url):
    ranks, engine = Ranks(url).push(0), Engine(url)
    engine.pull()
    ranks.states[0].update(states.make("rows", 0, 2))
    ranks.push(1)
    assert engine.pull().delta
    engine.state.update(states.make("columns", dtype=torch.bfloat16))
    assert not engine.pull().delta
    for rank in (0, 1):
        ranks.states[rank].update(states.make("columns", rank, 2))
    ranks.push(2)
    assert not engine.pull().delta


def test_changes_that_do_not_fit_the_budget_are_applied_in_waves(url, monkeypatch):
    source = {f"w{number}": noise(1 << 17, torch.bfloat16, number) for number in range(16)}
    target = {name: torch.empty_like(each) for name, each in source.items()}
    sizes, make_ready = [], Update._make_ready

    def measured(update, wave):
        ready = make_ready(update, wave)
        sizes.append(sum(edit.nbytes for batch in ready for edit in batch.edits))
        return ready

    monkeypatch.setattr(Update, "_make_ready", measured)
    with (
        shardwise.Publisher(source, url, delta=True) as publisher,
        shardwise.Subscriber(target, url, budget="8MiB") as subscriber,
    ):
        publisher.push(0)
        subscriber.pull()
        for each in source.values():
            bits_of(each)[::5] += 1
        publisher.push(1)
        assert subscriber.pull().delta
    assert all(torch.equal(bits_of(source[name]), bits_of(target[name])) for name in source)
    assert sum(sizes) > 4 << 20 and max(sizes) < 3 << 20


def rise_of_a_pull(url, budget):
    shardwise.Subscriber({"norm": torch.zeros(7)}, url).pull()  # loads the client
    target = {"wide": torch.ones(2, 12 << 20, dtype=torch.bfloat16)}
    with resident_rise() as rise:
        shardwise.Subscriber(target, url, budget=budget).pull()
    assert target["wide"][1, -2:].tolist() == [2, 3]
    return rise.bytes


def test_the_budget_holds_when_one_row_is_larger(url):
    source = {"wide": torch.full((2, 12 << 20), 2, dtype=torch.bfloat16), "norm": torch.zeros(7)}
    with shardwise.Publisher(source, url, delta=True) as publisher, Process() as engine:
        publisher.push(0)
        source["wide"][:, 63::64] = 3
        publisher.push(1)
        assert engine.call(rise_of_a_pull, url, 16 << 20) <= 16 << 20


def test_a_budget_is_refused_only_below_four_tiles(url):
    ranks = Ranks(url, budget=64).push(0)
    with pytest.raises(shardwise.InputError, match=r"need [\d.]+ KiB of the budget, and 8 KiB are free"):
        Engine(url, budget="8KiB").pull()
    engine = Engine(url, budget="64KiB")
    engine.pull()
    ranks.push(1, 2)
    assert engine.pull().version == 2


def sample_version(version):
    """What tests/bucket/format-1 holds. Two ranks wrote it, each with half the rows."""
    weight = (torch.arange(24 * 40).view(24, 40) % 251 / 8).bfloat16()
    for step in range(1, version + 1):
        weight[step::5, ::7] *= -(1 + step / 4)
    return {"weight": weight, "counts": torch.arange(6).view(2, 3) + version}


def test_a_folder_of_format_1_opens():
    target = {name: torch.zeros_like(each) for name, each in sample_version(0).items()}
    with shardwise.Subscriber(target, f"file://{Path(__file__).with_name('format-1')}") as subscriber:
        for version in range(3):
            assert subscriber.pull(version, exact=True, timeout=0).delta == (version > 0)
            assert all(torch.equal(target[name], each) for name, each in sample_version(version).items())


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "sync")
    store = Store(f"file://{tmp_path}/sync")
    with monkeypatch.context() as later:
        later.setattr(records, "FORMAT", 2)
        for name in store.children().objects:
            store.write(name, records.pack(VersionRecord([0])))
    for use in (lambda: Engine(store.url).pull(), lambda: Ranks(store.url)):
        with pytest.raises(shardwise.InputError, match="has sync format 2, and this shardwise reads 1"):
            use()
