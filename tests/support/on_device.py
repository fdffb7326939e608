"""Publishers and subscribers whose tensors lie on the accelerator of a test's other process, or else on its CPU."""

import logging
import os
from datetime import timedelta

import torch
import torch.distributed as dist

import shardwise
from shardwise.weights import device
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
