"""What a sync costs, as counts."""

import gc
import socket
import threading
from collections import Counter
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.profiler import ProfilerActivity, profile

from shardwise import Publisher, Shard, Subscriber
from shardwise.base import wire
from shardwise.weights import device
from shardwise.weights.sync import transfer
from shardwise.weights.transport import arena
from tests.support import memory
from tests.support.processes import Process, free_address, kept, run_ranks
from tests.sync.support import open_publisher, push


def steady_state(address, mode, transport, layers):
    model = fully_shard(nn.Sequential(*(nn.Linear(6, 7) for _ in range(layers))))
    engine = nn.Sequential(*(nn.Linear(6, 7) for _ in range(layers))).bfloat16()
    with (
        Publisher(model, address, mode=mode) as publisher,
        Subscriber(engine, address, transport=transport) as subscriber,
    ):

        def sync(version):
            publisher.push(version)
            subscriber.pull(version)
            publisher.wait(version, readers=2)
            publisher.reclaim()

        sync(1)
        sync(2)
        sent, send, here = Counter(), wire.Channel.send, threading.current_thread()

        def counting_send(channel, message):
            asks = threading.current_thread() is here or "lane" in threading.current_thread().name
            sent[type(message).__name__] += asks
            send(channel, message)

        collectives = dist.group.WORLD._get_sequence_number_for_group()
        with (
            mock.patch.object(wire.Channel, "send", counting_send),
            mock.patch.object(nn.Module, "state_dict", side_effect=AssertionError),
            mock.patch.object(transfer, "plan", side_effect=AssertionError),
            mock.patch.object(device, "byte_buffer", side_effect=AssertionError),
            mock.patch.object(arena, "allocate", side_effect=AssertionError),
            profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace,
        ):
            sync(3)
            sync(4)
        assert dist.group.WORLD._get_sequence_number_for_group() == collectives
        assert [event.name for event in trace.events() if event.cpu_memory_usage > 0] == []
        assert torch.equal(engine[-1].weight, model[-1].weight.full_tensor().bfloat16())
        return +sent


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("mode", ["staged", "direct"])
def test_a_steady_sync_allocates_nothing_and_sends_a_fixed_number_of_messages(mode, transport):
    each = ["Commit", "Acquire", "Release", "AwaitReaders", "Reserve" if mode == "staged" else "Withdraw"]
    expected = Counter(2 * (each + ["Fetch", "Fetch"] * (transport == "tcp")))
    for layers in (1, 150):
        assert run_ranks(2, steady_state, free_address(), mode, transport, layers) == [expected] * 2


def pull_within(address, budget, shapes, **options):
    state = {
        name: Shard(torch.ones(shape[::-1], dtype=torch.bfloat16).t(), shape, (0, 0)) for name, shape in shapes.items()
    }
    kept.subscriber = Subscriber(state, address, budget=budget, transport="tcp", **options)
    with mock.patch.object(device, "byte_buffer", wraps=device.byte_buffer) as allocate, memory.resident_rise() as rise:
        kept.subscriber.pull(1, exact=True)
        kept.subscriber.pull(2, exact=True)
    return sum(call.args[0] for call in allocate.call_args_list), rise.bytes


@pytest.mark.parametrize("delta", [False, True])
def test_the_budget_holds_when_one_row_is_larger(delta):
    address, budget, shapes = free_address(), 8 << 20, {"wide": (2, 12 << 20)}
    with Process() as trainer, Process() as engine:
        trainer.call(open_publisher, address, shapes=shapes)
        trainer.call(push, 1, 2)
        # The first pull also pages in torch's own code, so only its buffers are counted.
        assert engine.call(pull_within, address, 1 << 20, shapes, delta=delta)[0] <= 1 << 20
        buffers, rise = engine.call(pull_within, address, budget, shapes, delta=delta)
    assert 0 < buffers <= budget
    assert rise <= budget


def test_small_tensors_travel_packed():
    source = {f"w{index}": torch.full((3, 5), float(index)) for index in range(3000)}
    target = {name: torch.zeros(3, 5) for name in source}
    with (
        Publisher(source, "127.0.0.1:0") as publisher,
        Subscriber(target, publisher.address, transport="tcp") as reader,
    ):
        publisher.push(1)
        reader.pull()
        with mock.patch.object(wire.Channel, "write", autospec=True, side_effect=wire.Channel.write) as write:
            reader.pull()
    assert write.call_count <= 8
    assert all(torch.equal(source[name], target[name]) for name in source)


def open_and_close_many():
    def resources():
        gc.collect()
        return psutil.Process().num_fds(), threading.active_count(), memory.shared_mappings()

    before = resources()
    for mode, transport in [("staged", "shm"), ("direct", "tcp"), ("direct", "shm")] * 5:
        with (
            Publisher({"w": torch.ones(9)}, "127.0.0.1:0", mode=mode) as publisher,
            Subscriber({"w": torch.ones(9)}, publisher.address, transport=transport, relay=True) as subscriber,
        ):
            publisher.push(1)
            subscriber.pull()
            assert memory.shared_mappings() > 0
    del publisher, subscriber
    assert resources() == before


def test_closing_leaves_no_descriptor_thread_or_mapping():
    with Process() as process:
        process.call(open_and_close_many)


def test_shared_memory_has_no_name_that_could_outlive_a_kill():
    with Process() as trainer:
        trainer.call(open_publisher, free_address())
        trainer.call(push, 1)
        assert trainer.call(memory.shared_mappings) == 1
        mapped = Path(f"/proc/{trainer.pid}/maps").read_text().splitlines()
        assert [line for line in mapped if " rw-s " in line and not line.endswith("(deleted)")] == []


def test_separate_matrices_of_a_few_kilobytes_cross_a_socket_with_no_packing():
    source = {f"w{index}": torch.full((60, 32), float(index)) for index in range(700)}
    target = {name: Shard(torch.zeros(30, 32), (60, 32), (0, 0)) for name in source}
    with (
        Publisher(source, "127.0.0.1:0") as publisher,
        Subscriber(target, publisher.address, transport="tcp") as reader,
    ):
        publisher.push(1)
        with mock.patch.object(device, "byte_buffer", side_effect=AssertionError):
            reader.pull()
    assert all(torch.equal(source[name][:30], target[name].tensor) for name in source)


def test_runs_of_bytes_arrive_whole_when_system_calls_move_only_some():
    near, far = socket.socketpair()
    far.settimeout(5)
    with near, far:
        short = mock.Mock(wraps=near)
        short.sendmsg = lambda parts, *_: near.send(b"".join(parts)[:4])
        short.recvmsg_into = lambda parts, *_: near.recvmsg_into([parts[0], parts[1][:1]])
        wire.Channel(short, "it").write_parts([memoryview(part) for part in (b"abc", b"def", b"gh")])
        far.sendall(far.recv(8).ljust(8))  # all that was written is there by now
        wire.Channel(short, "it").read_parts(parts := [memoryview(bytearray(size)) for size in (2, 3, 3)])
    assert list(map(bytes, parts)) == [b"ab", b"cde", b"fgh"]
