"""Sync through a store, between tensors on a simulated accelerator."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise import InputError
from tests.bucket.support import Engine, Ranks, fill, follow_on_device
from tests.simulated import accelerator
from tests.simulated.test_sync import take
from tests.support.processes import Process, kept


@pytest.fixture(scope="module")
def process():
    with Process() as process:
        process.call(take, 1)
        yield process


@pytest.mark.parametrize("slots", ["host", "device"])
def test_deltas_through_a_store(process, slots, tmp_path):
    assert process.call(follow_on_device, f"file://{tmp_path}", slots) == [False, True, True, False]
    assert process.call(accelerator.contexts) == {1}


def push_within(url, budget):
    Ranks(url, 1, on=kept.on, slots="device", budget=budget).push(0)


def test_a_budget_that_cannot_hold_an_upload_is_refused(process, tmp_path):
    with pytest.raises(InputError, match="needs a budget of at least"):
        process.call(push_within, f"file://{tmp_path}", "64KiB")


class Crossings(TorchDispatchMode):
    """Counts the bytes that this thread copies between the host and a device."""

    nbytes = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        name = operation.overloadpacket.__name__
        pairs = {"to": [(result, arguments[0])], "_to_copy": [(result, arguments[0])], "copy_": [arguments[:2]]}
        for target, source in zip(*arguments[:2], strict=True) if name == "_foreach_copy_" else pairs.get(name, []):
            if torch.is_tensor(source) and target.device != source.device:
                self.nbytes += source.nbytes
        return result


def shares_that_cross(url):
    shapes = {"w": (600, 1000)}
    ranks, engine = Ranks(url, 1, shapes=shapes, on=kept.on, slots="device"), Engine(url, shapes=shapes, on=kept.on)
    ranks.push(0)
    engine.pull()
    fill(ranks.states[0], 1)
    shares = []
    for action in (ranks.publishers[0].push, engine.subscriber.pull):
        with Crossings() as crossings:
            action(1)
        shares.append(crossings.nbytes / engine.nbytes)
    return shares


def test_only_the_changes_cross_to_and_from_the_host(process, tmp_path):
    """One element in a hundred changes, and its place takes four times its own bytes."""
    assert all(0.04 < share < 0.1 for share in process.call(shares_that_cross, f"file://{tmp_path}"))
