"""Sync through a store, with changes found, applied and proved on the accelerator."""

import pytest
import torch

from shardwise.weights.transport.sums import checksum
from tests.bucket.support import follow_on_device
from tests.support import on_device
from tests.support.processes import Process, kept


@pytest.fixture(scope="module")
def process():
    """And whether it has an accelerator."""
    with Process() as process:
        yield process, process.call(on_device.take_device)


@pytest.mark.parametrize("slots", ["host", "device"])
def test_deltas_through_a_store(process, slots, tmp_path):
    process, accelerated = process
    deltas = process.call(follow_on_device, f"file://{tmp_path}", slots if accelerated else "host")
    assert deltas == [False, True, True, False]


def checksums():
    weights = torch.randn(100_003).bfloat16()
    return [checksum(weights.to(on)[1:]).item() for on in ("cpu", kept.on)]


def test_the_checksum_is_the_hosts(process):
    on_host, on_accelerator = process[0].call(checksums)
    assert on_host == on_accelerator
