"""Layout pairs x transports x modes x dtypes, with two publisher and two subscriber processes."""

import pytest
import torch
import torch.distributed as dist

import shardwise
from tests.support import states
from tests.support.processes import free_port, on_all, ranks

PAIRS = [("rows", "columns"), ("columns", "fused"), ("fused", "interleaved"), ("whole", "rows"), ("rows", "whole")]
DTYPES = {  # held, staged, wanted
    "fp32": (torch.float32, None, torch.float32),
    "fp32-staged-bf16": (torch.float32, torch.bfloat16, torch.bfloat16),
    "fp32-fp16": (torch.float32, None, torch.float16),
    "bf16-fp32": (torch.bfloat16, None, torch.float32),
}


@pytest.fixture(scope="module")
def one_host():
    with ranks(4) as processes:
        yield processes, "127.0.0.1"


@pytest.fixture(scope="module")
def two_hosts(hosts):
    with ranks(4, [hosts[0], hosts[0], hosts[1], hosts[1]]) as processes:
        yield processes, hosts[0].ip


def sync_three_versions(address, pair, transport, mode, dtypes):
    (held, staged, wanted), rank = DTYPES[dtypes], dist.get_rank()
    group = dist.group.WORLD if transport == "group" else None
    if rank < 2:
        state = states.make(pair[0], rank, 2, held)
        options = {"mode": mode, "rank": rank, "world_size": 2, "dtype": staged, "group": group}
        with shardwise.Publisher(state, address, **options) as publisher:
            for version in (1, 2, 3):
                publisher.reclaim()
                states.fill(state, version)
                publisher.push(version)
                publisher.wait(version, readers=2)
        return None
    state = states.make(pair[1], rank - 2, 2, wanted)
    crossing = staged if staged and mode == "staged" else held
    options = {"transport": transport, "budget": "4MiB" if rank == 2 else "48KiB", "group": group, "verify": rank == 2}
    with shardwise.Subscriber(state, address, **options) as subscriber:
        for version in (1, 2, 3):
            report = subscriber.pull(version)
            assert states.wrong_names(state, version, through=crossing) == []
            assert (report.version, report.bytes) == (version, states.elements(state) * crossing.itemsize)
    return report.transport


@pytest.mark.parametrize("dtypes", DTYPES)
@pytest.mark.parametrize("mode", ["staged", "direct"])
@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
@pytest.mark.parametrize(
    ("where", "transport", "used"),
    [
        ("one_host", "auto", "shm"),
        ("one_host", "group", "group"),
        ("two_hosts", "auto", "tcp"),
        ("two_hosts", "nixl", "nixl"),
    ],
)
@pytest.mark.one_in(3)
def test_every_element_arrives(request, where, transport, used, pair, mode, dtypes):
    processes, ip = request.getfixturevalue(where)
    try:
        reports = on_all(processes, sync_three_versions, f"{ip}:{free_port()}", pair, transport, mode, dtypes)
    except BaseException:
        for process in processes:  # they are out of step now: let the remaining cases fail at once
            process.kill()
        raise
    assert reports == [None, None, used, used]
