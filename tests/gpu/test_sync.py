"""Weights between two processes, by every way that one host has."""

import os
import time

import pytest
import torch

from shardwise.weights import device
from shardwise.weights.transport.copying import CopyList
from tests.support import on_device
from tests.support.processes import Process, free_address, kept, on_all, ranks

LARGE = {"wide": (1500, 2048), **{f"w{index}": (64 + index, 96) for index in range(20)}}


@pytest.fixture(scope="module")
def pair():
    """A trainer and an engine, on two accelerators if there are two, and whether there is one at all."""
    with ranks(2) as processes:
        for index, process in enumerate(processes):
            process.start(on_device.take_device, index)
        yield *processes, [process.result() for process in processes][-1]


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("way", ["direct", "host slots", "device slots"])
def test_every_element_arrives_and_auto_needs_no_fallback(pair, way, transport):
    trainer, engine, accelerated = pair
    slots = "device" if way == "device slots" and accelerated else "host"
    publishing = {"mode": "direct"} if way == "direct" else {"slots": slots, "dtype": torch.bfloat16}
    subscribing = {"transport": transport, "verify": True, "shapes": LARGE}
    used = on_device.sync_three_versions(trainer, engine, {**publishing, "shapes": LARGE}, subscribing)
    shared = "cuda-ipc" if accelerated and way != "host slots" else "shm"
    assert used == ("tcp" if transport == "tcp" else shared)
    # Not every GPU can pin read-only memory, and that has a way round.
    assert [each for each in engine.call(on_device.take_notices) if "pinned buffers" not in each] == []
    assert trainer.call(on_device.take_notices) == []


def test_deltas(pair):
    assert on_device.sync_three_versions(*pair[:2], {"dtype": torch.bfloat16}, {"delta": True}) == "tcp"


def test_a_reader_in_pinned_host_memory(pair):
    assert on_device.sync_three_versions(*pair[:2], {"mode": "direct"}, {"on_host": True}) != "tcp"


def test_a_reader_in_the_publishers_own_process(pair):
    assert on_device.sync_three_versions(pair[0], pair[0], {"mode": "direct"}, {}) != "tcp"


def test_over_a_process_group(pair):
    assert on_all(pair[:2], on_device.sync_over_a_group, free_address(), "direct", LARGE, "256MiB") == [None, "group"]


def take_device_with_expandable_segments():
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    on_device.take_device()


def test_expandable_segments_are_shared_or_else_auto_says_why_not(pair):
    with Process() as trainer:
        trainer.call(take_device_with_expandable_segments)
        used = on_device.sync_three_versions(trainer, pair[1], {"mode": "direct"}, {})
    assert (used == "tcp") == any("over TCP" in each for each in pair[1].call(on_device.take_notices))


def bytes_held_after_freeing(seconds=10):
    """What the published tensors still take once their owner has freed them."""
    tensors = [shard.tensor for shards in kept.source.values() for shard in shards]
    if kept.on == device.HOST:
        return 0
    left = torch.accelerator.memory_allocated() - sum(tensor.nbytes for tensor in tensors)
    for tensor in tensors:
        tensor.untyped_storage().resize_(0)
    deadline = time.monotonic() + seconds
    while (held := torch.accelerator.memory_allocated() - left) > 0 and time.monotonic() < deadline:
        device.return_freed_memory()
    return max(0, held)


def test_a_killed_reader_strands_no_memory(pair):
    trainer = pair[0]
    address = trainer.call(on_device.open_publisher, shapes=LARGE, mode="direct")
    trainer.call(on_device.push, 1)
    with Process() as engine:
        engine.call(on_device.take_device)
        engine.call(on_device.open_subscriber, address, shapes=LARGE)
        engine.call(on_device.pull, 1)
    assert trainer.call(bytes_held_after_freeing) == 0
    trainer.call(on_device.close_publisher)


@pytest.mark.parametrize("columns", [48, 45])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_strided_boxes_share_one_launch(caplog, dtype, columns):
    on = device.select(0)
    sources = [torch.randn(3000 + 7 * index, 64, device=on)[:, 8 : 8 + columns] for index in range(12)]
    targets = [torch.zeros(len(source), 56, dtype=dtype, device=on) for source in sources]
    copies = CopyList((target[:, :columns], source) for target, source in zip(targets, sources, strict=True))
    copies.run_and_wait()
    for target, source in zip(targets, sources, strict=True):
        assert torch.equal(target, torch.nn.functional.pad(source.to(dtype), (0, 56 - columns)))
    assert (len(copies._launches), caplog.messages) == (on.type == "cuda", [])


def test_an_engine_takes_the_trainers_memory_where_torch_can_move_a_storage(pair):
    with Process() as engine:
        engine.call(on_device.take_device)
        shared = on_device.share_three_versions(pair[0], engine)
    assert shared == hasattr(torch.UntypedStorage, "_swap_data_ptr_")


@pytest.mark.parametrize("slots", ["host", "device"])
def test_a_delta_is_applied_and_proved_on_the_device(pair, slots):
    on_device.sync_deltas(*pair[:2], slots)
    assert [each for each in pair[1].call(on_device.take_notices) if "checksums differ" in each]


def test_pinned_memory_is_pinned():
    on = device.select(0)
    memory = device.host_buffer(3 << 20, {on} - {device.HOST})
    memory.copy_(torch.full((3 << 20,), 7, dtype=torch.uint8, device=on), non_blocking=True)
    device.finish_copies({on} - {device.HOST})
    assert (memory.is_pinned(), memory.unique().tolist()) == (on != device.HOST, [7])
