"""Publishers and subscribers whose tensors lie on the accelerator of a test's other process, or else on its CPU."""

import logging
import os
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

import shardwise
from shardwise.weights import device
from shardwise.weights.sync.connection import Connection
from shardwise.weights.transport import packing
from tests.support import states
from tests.support.processes import kept


class _Notices(logging.Handler):
    def emit(self, record):
        kept.notices.append(record.getMessage())


def take_device(index=0):
    """Returns whether it is an accelerator."""
    kept.on, kept.notices = device.select(index % max(1, device.count())), []
    logging.getLogger("shardwise").handlers = [_Notices()]
    logging.getLogger("shardwise").setLevel(logging.INFO)
    return kept.on != device.HOST


def take_notices():
    notices, kept.notices = kept.notices, []
    return notices


def open_publisher(layout="rows", shapes=states.SHAPES, **options):
    kept.layout, kept.shapes = layout, shapes
    kept.source = states.make(layout, shapes=shapes, on=kept.on)
    kept.publisher = shardwise.Publisher(kept.source, "127.0.0.1:0", rank=0, world_size=1, **options)
    return kept.publisher.address


def push(version):
    kept.publisher.reclaim()
    host = states.fill(states.make(kept.layout, shapes=kept.shapes), version)
    for name, shards in kept.source.items():
        for shard, values in zip(shards, host[name], strict=True):
            shard.tensor.copy_(
                values.tensor, non_blocking=True
            )  # as after an optimizer's step, the work is only queued
    kept.publisher.push(version)


def close_publisher():
    kept.publisher.close()
    kept.publisher = kept.source = None


def open_subscriber(address, layout="columns", shapes=states.SHAPES, *, on_host=False, **options):
    """It holds the second of two parts in bf16. On the host they are pinned, so copies into them are only queued."""
    kept.target = states.make(layout, 1, 2, torch.bfloat16, shapes, device.HOST if on_host else kept.on)
    if on_host and kept.on != device.HOST:
        for shards in kept.target.values():
            shards[:] = [shardwise.Shard(each.tensor.pin_memory(), each.shape, each.offset) for each in shards]
    kept.subscriber = shardwise.Subscriber(kept.target, address, **options)


def pull(version):
    """Returns the transport."""
    report = kept.subscriber.pull(version, exact=True)
    wrong = states.wrong_names(kept.target, version)
    assert not wrong, f"stale or wrong: {wrong}"
    return report.transport


def close_subscriber():
    kept.subscriber.close()
    kept.subscriber = kept.target = None


def sync_three_versions(trainer, engine, publishing, subscribing):
    """Between two `Process`es, or within one. Returns the transport."""
    engine.call(open_subscriber, trainer.call(open_publisher, **publishing), **subscribing)
    try:
        for version in (1, 2, 3):
            trainer.call(push, version)
            transport = engine.call(pull, version)
    finally:
        engine.call(close_subscriber)
        trainer.call(close_publisher)
    return transport


def nudge_and_push(version):
    """Change one element in a hundred, by work that is only queued."""
    kept.source["w"].view(-1)[version::100] += 1
    kept.publisher.push(version)


def open_nudged_publisher(slots):
    kept.source = {"w": torch.zeros(300, 1000, device=kept.on)}
    slots = "host" if kept.on == device.HOST else slots
    kept.publisher = shardwise.Publisher(
        kept.source, "127.0.0.1:0", rank=0, world_size=1, dtype=torch.bfloat16, slots=slots
    )
    nudge_and_push(0)
    return kept.publisher.address


def open_nudged_subscriber(address):
    kept.target = torch.zeros(1000, 300, dtype=torch.bfloat16, device=kept.on).t()
    kept.subscriber = shardwise.Subscriber({"w": kept.target}, address, delta=True)
    kept.subscriber.pull(0)


def fetch_and_pull(version):
    """Returns whether it was a delta."""
    with mock.patch.object(packing, "host_array", wraps=packing.host_array) as read_on_the_host:
        if version % 2:
            kept.subscriber.fetch(version)
        report = kept.subscriber.pull(version)
    assert kept.on == device.HOST or not read_on_the_host.called
    expected = (torch.arange(300_000) % 100 <= version).view(300, 1000)
    assert torch.equal(kept.target.cpu(), expected.bfloat16())
    assert report.bytes < 12_000  # of 600,000
    return report.delta


def spoil_and_pull(version):
    kept.target[5, 50] = 7
    return kept.subscriber.pull(version).delta, kept.target[5, 50].item()


def sync_deltas(trainer, engine, slots):
    """Two deltas, of which one is fetched first, and a third that finds the engine's weights spoiled."""
    engine.call(open_nudged_subscriber, trainer.call(open_nudged_publisher, slots))
    try:
        for version in (1, 2):
            trainer.call(nudge_and_push, version)
            assert engine.call(fetch_and_pull, version)
        trainer.call(nudge_and_push, 3)
        assert engine.call(spoil_and_pull, 3) == (False, 0)
    finally:
        engine.call(close_subscriber)
        trainer.call(close_publisher)


def open_sharing():
    kept.target = states.make("whole", on=kept.on)
    kept.connection = Connection(kept.target, share=True)


def use_shared(address, version):
    """Returns whether the weights were shared."""
    pulled = kept.connection.pull(address, version, 10)
    wrong = states.wrong_names(kept.target, version)
    assert not wrong, f"stale or wrong: {wrong}"
    kept.connection.suspend()
    return kept.connection.shares and not pulled.bytes


def close_sharing():
    kept.connection.close()
    kept.connection = kept.target = None


def share_three_versions(trainer, engine):
    """Between two `Process`es on one device. Returns whether nothing was copied."""
    address, shared = trainer.call(open_publisher, "whole", mode="direct"), []
    engine.call(open_sharing)
    try:
        for version in (1, 2, 3):
            trainer.call(push, version)
            shared.append(engine.call(use_shared, address, version))
    finally:
        engine.call(close_sharing)
        trainer.call(close_publisher)
    return all(shared)


def sync_over_a_group(address, mode, shapes, budget):
    """On two ranks: the first publishes, and the second subscribes."""
    os.environ.update(NCCL_HOSTID=f"rank-{dist.get_rank()}", NCCL_SOCKET_IFNAME="lo")  # they may share one GPU
    group = dist.new_group(backend=device.collective_backend(kept.on), timeout=timedelta(seconds=60))
    if dist.get_rank() == 0:
        state = states.make("rows", shapes=shapes, on=kept.on)
        with shardwise.Publisher(state, address, mode=mode, rank=0, world_size=1, group=group) as publisher:
            for version in (1, 2):
                publisher.reclaim()
                states.fill(state, version)
                publisher.push(version)
        return None
    open_subscriber(address, shapes=shapes, transport="group", group=group, budget=budget)
    with kept.subscriber:
        return [pull(version) for version in (1, 2)][-1]
