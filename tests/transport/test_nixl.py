"""Real NIXL, over UCX's TCP, on a host with no route out."""

import sys

import pytest
import torch

from shardwise import Publisher, Shard, Subscriber, SyncError
from shardwise.weights.transport import nixl, rdma
from tests.support.processes import Process


@pytest.fixture(scope="module")
def host(hosts):
    with Process(hosts[0]) as process:
        yield process


def numbered(rows, columns):
    return torch.arange(rows * columns, dtype=torch.float32).view(rows, columns)


def descriptors_for(columns, budget, dtype):
    """Pull the right half of a matrix of 64 rows, and count the runs that NIXL is asked for in one slot."""
    source, target = numbered(64, 2 * columns), torch.zeros(64, columns, dtype=dtype)
    original, counts = nixl._descriptors, []

    def counting(region, offsets, length):
        counts.append(len(offsets))
        return original(region, offsets, length)

    state = {"w": Shard(target, source.shape, (0, columns))}
    with (
        pytest.MonkeyPatch.context() as patch,
        Publisher({"w": source}, "127.0.0.1:0") as publisher,
        Subscriber(state, publisher.address, transport="nixl", budget=budget) as subscriber,
    ):
        patch.setattr(nixl, "_descriptors", counting)
        patch.setattr(nixl, "_STEP_BYTES", 40 << 10)
        for version in (1, 2, 3):
            source += 1
            publisher.push(version)
            assert subscriber.pull(version).bytes == 4 * target.numel()
            assert torch.equal(target, source[:, columns:].to(dtype))
    return sum(counts) // 4  # two sides, two slots


@pytest.mark.parametrize(
    ("columns", "budget", "dtype", "runs"),
    [
        (96, "4MiB", torch.float32, 0),
        (1024, "4MiB", torch.float32, 64),
        (1024, "16KiB", torch.float32, 0),
        (1024, "128KiB", torch.float64, 64),
    ],
    ids=["short rows", "long rows", "over the budget", "cast through both buffers"],
)
def test_a_column_slice_costs_descriptors_only_if_its_rows_are_long(host, columns, budget, dtype, runs):
    assert host.call(descriptors_for, columns, budget, dtype) == runs


def pull_while_nixl_fails(method, call):
    """The error of a pull in which that call of a method of NIXL's agent fails. The next pull must work."""
    nixl.NixlAgent("127.0.0.1").close()  # imports NIXL, with its switches set
    agent, calls = sys.modules["nixl"].nixl_agent, []
    original = getattr(agent, method)

    def failing(*arguments):
        calls.append(None)
        if len(calls) == call:
            raise OSError("no such luck")
        return original(*arguments)

    source, target = numbered(3, 5), torch.zeros(3, 5)
    with (
        pytest.MonkeyPatch.context() as patch,
        Publisher({"w": source}, "127.0.0.1:0") as publisher,
        Subscriber({"w": target}, publisher.address, transport="nixl") as subscriber,
    ):
        patch.setattr(agent, method, failing)
        publisher.push(1)
        with pytest.raises(SyncError) as failure:
            subscriber.pull()
        assert not target.any()
        subscriber.pull()
    assert torch.equal(target, source)
    return str(failure.value)


@pytest.mark.parametrize(
    ("method", "call", "words"),
    [
        ("create_backend", 1, "start"),  # the reader's
        ("create_backend", 2, "start"),  # the holder's
        ("register_memory", 1, "register"),  # the holder's
        ("register_memory", 2, "register 60 bytes of DRAM"),  # the reader's
        ("get_agent_metadata", 1, "expose"),
        ("add_remote_agent", 1, "connect to publisher rank 0"),
        ("initialize_xfer", 1, "prepare to read from publisher rank 0"),
    ],
)
def test_a_failure_to_set_up_is_a_sync_error_and_does_not_last(host, method, call, words):
    error = host.call(pull_while_nixl_fails, method, call)
    assert error.startswith(f"NIXL cannot {words}")
    assert error.endswith("no such luck")


def read_with_new_agents():
    source, target = numbered(3, 5), torch.zeros(3, 5)
    names = set()
    with (
        Publisher({"w": source}, "127.0.0.1:0") as publisher,
        Subscriber({"w": target}, publisher.address, transport="nixl") as subscriber,
    ):
        for version in (1, 2, 3):
            source += 1
            publisher.push(version)
            subscriber.pull(version)
            assert torch.equal(target, source)
            names.add(subscriber._feed._reader.nixl_agent.api.name)
            subscriber._feed._disconnect()
            agent, subscriber._feed._reader.nixl_agent = subscriber._feed._reader.nixl_agent, None
            if agent:
                agent.close()
    return len(names)


def test_after_its_agent_was_closed_a_reader_reads_with_a_new_one(host):
    assert host.call(read_with_new_agents) == 3


def add_device(root, number, *, state="4: ACTIVE", node=True, driver="mlx5_core"):
    device = root / f"sys/class/infiniband/nic{number}"
    verbs = root / f"sys/class/infiniband_verbs/uverbs{number}"
    for folder in (device / "ports/1", device / "device", verbs, root / "dev/infiniband"):
        folder.mkdir(parents=True, exist_ok=True)
    (verbs / "ibdev").write_text(f"{device.name}\n")
    (device / "ports/1/state").write_text(f"{state}\n")
    (device / "device/driver").symlink_to(root / "sys/bus/pci/drivers" / driver)
    if node:
        (root / "dev/infiniband" / verbs.name).touch()


def test_only_a_device_that_is_up_and_can_be_opened_counts_as_rdma(tmp_path):
    assert rdma.usable_devices(tmp_path) == []
    add_device(tmp_path, 0, state="1: DOWN")
    add_device(tmp_path, 1, node=False)
    add_device(tmp_path, 2, driver="efa")
    add_device(tmp_path, 3)
    assert rdma.usable_devices(tmp_path) == ["nic3"]
