"""The weight sync between processes whose tensors are on simulated accelerators."""

import threading
from unittest import mock

import pytest
import torch

import shardwise
from shardwise.base.wire import Channel
from shardwise.weights import device
from shardwise.weights.sync import transfer
from shardwise.weights.sync.connection import Connection
from shardwise.weights.transport import packing, routes
from shardwise.weights.transport.copying import CopyList
from tests.simulated import accelerator
from tests.support import on_device, states
from tests.support.on_device import sync_three_versions
from tests.support.processes import Process, free_address, kept, on_all, ranks, spawned
from tests.sync.support import until

WAYS = {
    "direct": {"mode": "direct"},
    "host slots": {"dtype": torch.bfloat16},
    "device slots": {"dtype": torch.bfloat16, "slots": "device"},
}
SMALL_BATCHES = {"budget": "256KiB"}


def take(index):
    accelerator.install()
    on_device.take_device(index)


def refuse(*calls):
    accelerator.driver().refused = set(calls)


def driver_facts():
    driver = accelerator.driver()
    return {**driver.calls, "opened on": set(driver.opened_on), "contexts": accelerator.contexts()}


@pytest.fixture
def pair():
    with spawned([None, None]) as (trainer, engine):
        trainer.call(take, 0)
        engine.call(take, 1)
        yield trainer, engine


@pytest.mark.parametrize("way", WAYS)
def test_every_element_arrives_by_every_transport(pair, way):
    for layout in ("columns", "fused"):
        for options in ({}, {"transport": "tcp"}, {"delta": True}):
            used = sync_three_versions(*pair, WAYS[way], {"layout": layout, **SMALL_BATCHES, **options})
            shared = "shm" if way == "host slots" else "cuda-ipc"
            assert used == (shared if not options or (way == "direct" and "delta" in options) else "tcp")
    assert pair[1].call(on_device.take_notices) == []
    # Neither process, on none of its threads, has touched the other's device.
    assert [process.call(driver_facts)["contexts"] for process in pair] == [{0}, {1}]


def test_device_slots_are_one_handle_opened_on_the_readers_device_and_nothing_is_pinned(pair):
    sync_three_versions(*pair, WAYS["device slots"], {})
    assert pair[0].call(driver_facts) == {"export": 1, "release": 1, "opened on": set(), "contexts": {0}}
    assert pair[1].call(driver_facts) == {"open": 1, "opened on": {1}, "contexts": {1}}


@pytest.mark.parametrize("mode", ["staged", "direct"])
@pytest.mark.parametrize("budget", ["256KiB", "256MiB"])
def test_over_a_group(mode, budget):
    with ranks(2) as processes:
        for index, process in enumerate(processes):
            process.call(take, index)
        shapes = {**states.SHAPES, "wide": (700, 2000)}
        assert on_all(processes, on_device.sync_over_a_group, free_address(), mode, shapes, budget) == [None, "group"]


def test_memory_that_cannot_be_pinned_is_read_through_buffers(pair):
    pair[0].call(refuse, "pin")
    pair[1].call(refuse, "pin read-only")
    assert sync_three_versions(*pair, WAYS["host slots"], SMALL_BATCHES) == "shm"
    assert ["cannot be pinned" in each for side in pair for each in side.call(on_device.take_notices)] == [True, True]
    assert 0 < pair[1].call(driver_facts)["pin"] <= 2


@pytest.mark.parametrize(("side", "call"), [(0, "export"), (1, "open")])
def test_auto_falls_back_to_tcp_with_a_warning_and_shm_does_not(pair, side, call):
    pair[side].call(refuse, call)
    assert sync_three_versions(*pair, WAYS["direct"], {}) == "tcp"
    (warning,) = pair[1].call(on_device.take_notices)
    assert "over TCP" in warning and f"refuses to {call}" in warning
    with pytest.raises(shardwise.SyncError, match=f"refuses to {call}"):
        sync_three_versions(*pair, WAYS["direct"], {"transport": "shm"})
    facts = pair[0].call(driver_facts)
    assert facts.get("export") == facts.get("release")


def test_a_reader_in_the_same_process_opens_no_handle(pair):
    assert sync_three_versions(pair[0], pair[0], WAYS["direct"], {}) == "cuda-ipc"
    assert "open" not in pair[0].call(driver_facts)


def test_a_pull_into_pinned_host_tensors_has_landed_when_it_returns(pair):
    assert sync_three_versions(*pair, WAYS["direct"], {"on_host": True}) == "cuda-ipc"


def test_a_killed_readers_handles_are_released_once(pair):
    trainer, engine = pair
    engine.call(on_device.open_subscriber, trainer.call(on_device.open_publisher, mode="direct"))
    trainer.call(on_device.push, 1)
    engine.call(on_device.pull, 1)
    exported = trainer.call(driver_facts)["export"]
    assert (exported, "release" in trainer.call(driver_facts)) == (len(states.SHAPES) - 1, False)
    engine.kill()
    until(lambda: trainer.call(driver_facts).get("release") == exported)
    trainer.call(on_device.close_publisher)
    assert trainer.call(driver_facts)["release"] == exported


def rise_of_a_sync(budget):
    take(0)
    source = {"embedding": torch.ones(2000, 1000, device=kept.on)}
    target = {"embedding": torch.zeros(1000, 2000, device=kept.on, dtype=torch.float16).t()}
    with (
        shardwise.Publisher(source, "127.0.0.1:0", dtype=torch.float16, budget=budget) as publisher,
        shardwise.Subscriber(target, publisher.address, budget=budget) as subscriber,
    ):
        device.take_peak_bytes()
        before, rises = torch.accelerator.memory_allocated(), []
        for action in (publisher.push, subscriber.pull):
            action(1)
            rises.append(device.take_peak_bytes() - before)
    assert target["embedding"].float().sum().item() == 2000 * 1000
    return rises


def test_the_temporaries_of_casts_and_strides_stay_within_the_budget():
    with Process() as process:
        assert all(0 < rise <= 1 << 20 for rise in process.call(rise_of_a_sync, 1 << 20))


def pinned_for(nbytes):
    take(0)
    buffer = device.host_buffer(nbytes, {kept.on})
    held = accelerator.pinned_bytes(), buffer.is_pinned()
    del buffer
    return held, accelerator.pinned_bytes()


def test_pinned_memory_has_its_exact_size_and_ends_with_its_tensor():
    with Process() as process:
        assert process.call(pinned_for, (4 << 20) + 1) == (((4 << 20) + 1, True), 0)


def sleep_and_pull(address, transport, versions):
    """As an engine does: the weights lose their memory, and wake at other addresses."""
    target = states.make("columns", 1, 2, torch.bfloat16, on=kept.on)
    storages = [shard.tensor.untyped_storage() for shards in target.values() for shard in shards]
    connection = Connection(target, transport=transport)
    decoys, addresses = [], set()
    with (
        mock.patch.object(transfer, "plan", wraps=transfer.plan) as plan,
        mock.patch.object(routes, "Define", wraps=routes.Define) as define,
    ):
        counts = []
        for version in versions:
            connection.pull(address, version, 10)
            assert states.wrong_names(target, version) == []
            counts.append((plan.call_count, define.call_count, dict(accelerator.driver().calls)))
            addresses.add(storages[0].data_ptr())
            connection.suspend()
            assert not connection.subscriber.whole
            for storage in storages:
                nbytes = storage.nbytes()
                storage.resize_(0)
                decoys.append(torch.empty(nbytes, dtype=torch.uint8, device=kept.on))
                storage.resize_(nbytes)
    connection.close()
    assert len(addresses) == len(versions)
    return counts


@pytest.mark.parametrize(("way", "transport"), [("host slots", "shm"), ("device slots", "shm"), ("host slots", "tcp")])
def test_a_wake_neither_plans_nor_pins_nor_opens_again(pair, way, transport):
    address = pair[0].call(on_device.open_publisher, **WAYS[way])
    for version in (1, 2):
        pair[0].call(on_device.push, version)
    first, *later = pair[1].call(sleep_and_pull, address, transport, (1, 2, 1))
    assert (first[0], bool(first[2])) == (1, True)
    assert later == [first, first]


def order_of_copies_and_sends():
    """On the holder's threads and on the reader's, over one lane."""
    take(0)
    source = {f"w{index}": torch.full((40, 100), float(index), device=kept.on) for index in range(30)}
    target = {name: torch.zeros(100, 40, device=kept.on).t() for name in source}
    events = []

    def recording(owner, name, event, when=lambda *_: True):
        original = getattr(owner, name)
        return mock.patch.object(
            owner, name, lambda *given: (when(*given) and events.append(event), original(*given))[1]
        )

    def crossing(copies):
        return any(target.device != source.device for target, source in copies._pairs)

    with (
        shardwise.Publisher(source, "127.0.0.1:0", mode="direct") as publisher,
        shardwise.Subscriber(target, publisher.address, transport="tcp", budget=6 * 48000) as subscriber,
    ):
        publisher.push(1)
        subscriber.pull()
        with (
            recording(packing.Packed, "start_gather", "gather"),
            recording(Channel, "write", "send", lambda _, data: len(data) == 48000),
            recording(Channel, "read_into", "receive", lambda _, data: len(data) == 48000),
            recording(device.Mark, "wait", "wait", lambda _: "lane" in threading.current_thread().name),
            mock.patch.object(CopyList, "run", autospec=True, side_effect=CopyList.run) as run,
        ):
            subscriber.pull()
    assert all(torch.equal(source[name], target[name]) for name in source)
    return events, sum(len(call.args[0]) for call in run.call_args_list if crossing(call.args[0]))


def test_tcp_copies_one_batch_while_it_sends_another_and_each_crosses_in_one_copy():
    with Process() as process:
        events, crossings = process.call(order_of_copies_and_sends)
    assert [each for each in events if each in ("gather", "send")][:5] == ["gather", "gather", "send", "gather", "send"]
    assert [each for each in events if each in ("receive", "wait")][:4] == ["receive", "receive", "wait", "receive"]
    assert crossings == 2 * 10  # 30 tensors in 10 batches, on two sides


def remove(wait):
    mock.patch(f"shardwise.weights.device.{wait}").start()


@pytest.mark.parametrize(
    ("side", "wait", "way", "subscribing"),
    [
        (0, "finish_copies", "host slots", {}),
        (0, "finish_copies", "device slots", {}),
        (0, "synchronize", "direct", {}),
        (1, "finish_copies", "direct", {"on_host": True}),
        (0, "Mark.wait", "direct", {"transport": "tcp", **SMALL_BATCHES}),
        (1, "Mark.wait", "direct", {"transport": "tcp", **SMALL_BATCHES}),
    ],
)
def test_the_simulation_catches_a_removed_wait(pair, side, wait, way, subscribing):
    pair[side].call(remove, wait)
    with pytest.raises((AssertionError, RuntimeError), match=r"stale or wrong|before its copy"):
        sync_three_versions(*pair, WAYS[way], subscribing)


@pytest.mark.parametrize("slots", ["host", "device"])
def test_a_delta_is_applied_and_proved_on_the_device(pair, slots):
    on_device.sync_deltas(*pair, slots)


def test_an_engine_on_the_trainers_device_reads_its_memory():
    with spawned([None, None]) as pair:
        on_all(pair, take, 0)
        assert on_device.share_three_versions(*pair)
        assert pair[1].call(driver_facts)["open"] == len(states.SHAPES) - 1


def test_an_engine_on_another_device_keeps_a_copy(pair):
    assert not on_device.share_three_versions(*pair)
    (warning,) = pair[1].call(on_device.take_notices)
    assert "another host or device" in warning
