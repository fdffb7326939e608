"""An engine that reads the trainer's own memory."""

import contextlib

import pytest
import torch

from shardwise import Publisher, SyncError
from shardwise.base import threads
from shardwise.weights.sync.connection import Connection
from tests.support import models


@contextlib.contextmanager
def sharing(source, target, **options):
    with (
        Publisher(source, "127.0.0.1:0", **{"mode": "direct", **options}) as publisher,
        contextlib.closing(Connection(target, share=True)) as connection,
    ):
        publisher.push(1)
        yield publisher, connection, connection.pull(publisher.address, 1, 10)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_a_model_follows_the_trainers_with_no_copy(architecture):
    trained, engine = models.build(architecture, seed=1), models.build(architecture, seed=2)
    with sharing(trained, engine) as (publisher, connection, pulled):
        assert (connection.shares, pulled.bytes) == (True, 0)
        publisher.wait(1, timeout=0)
        assert torch.equal(models.logits(engine), models.logits(models.build(architecture, seed=1)))
        connection.suspend()
        publisher.reclaim()
        later = models.build(architecture, seed=3)
        trained.load_state_dict(later.state_dict())
        assert connection.holds is None
        assert torch.equal(models.logits(engine), models.logits(later))  # with no pull, so it is the same memory

        for parameter in trained.parameters():
            parameter.data = 2 * parameter.data  # which moves it
        publisher.push(2)
        connection.pull(publisher.address, 2, 10)
        assert torch.equal(models.logits(engine), models.logits(trained))


def test_reclaim_waits_until_the_weights_are_given_back():
    with sharing({"w": torch.ones(9)}, {"w": torch.zeros(9)}) as (publisher, connection, _):
        reclaiming = threads.start("reclaim", publisher.reclaim, errors_to=threads.RESULT)
        assert not reclaiming.join(0.2)
        connection.suspend()
        reclaiming.result(10)


def test_an_engine_that_kept_the_weights_too_long_is_told():
    with sharing({"w": torch.ones(9)}, {"w": torch.zeros(9)}, lease_seconds=0.01) as (publisher, connection, _):
        publisher.reclaim()
        with pytest.raises(SyncError, match="version 1 may have changed while it was in use"):
            connection.suspend()
        publisher.push(2)
        connection.pull(publisher.address, 2, 10)
        assert connection.holds.version == 2


def test_closing_gives_the_tensors_memory_of_their_own():
    source, target = torch.ones(9), torch.zeros(9)
    with sharing({"w": source}, {"w": target}) as (_, connection, _):
        connection.close()
        target.fill_(5)
        assert source.tolist() == [1] * 9


@pytest.mark.parametrize(
    ("target", "options", "reason"),
    [
        (torch.zeros(3, 4).bfloat16(), {}, "w is torch.bfloat16 on cpu here"),
        (torch.zeros(4, 3).t(), {}, "w is laid out differently"),
        (torch.zeros(4, 4)[:3], {}, "something that is not synced"),
        (torch.zeros(3, 4), {"mode": "staged"}, 'not in mode="direct"'),
    ],
)
def test_what_cannot_be_shared_is_copied_with_a_warning(caplog, target, options, reason):
    source = torch.arange(12.0).view(3, 4)
    with sharing({"w": source}, {"w": target}, **options) as (_, connection, pulled):
        assert (connection.shares, pulled.bytes) == (False, 48)
    assert torch.equal(target.float(), source)
    assert reason in caplog.text
