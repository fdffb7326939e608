import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from shardwise import LayoutError, Publisher, Subscriber
from tests.support import models
from tests.support.processes import free_address, run_ranks


def train_and_sync(address, mode):
    torch.manual_seed(0)
    with torch.device("meta"):
        model = fully_shard(nn.Linear(5, 7))
    model.to_empty(device="cpu").reset_parameters()
    engine, optimizer = nn.Linear(5, 7), torch.optim.AdamW(model.parameters(), lr=0.1)
    with Publisher(model, address, mode=mode) as publisher, Subscriber(engine, address) as subscriber:
        for version in range(4):
            expected = model.weight.full_tensor()
            if version == 2:
                with torch.no_grad():
                    model(torch.ones(5))  # leaves whole tensors in place of the shards
            if version == 1:  # as an offload would
                model._apply(torch.clone)
                engine.weight.data = engine.weight.data.clone()
            publisher.push(version)
            subscriber.pull(version)
            assert torch.equal(engine.weight, expected)
            publisher.wait(version, readers=3)
            publisher.reclaim()
            model(torch.randn(5)).square().sum().backward()
            optimizer.step()
            assert not torch.equal(model.weight.full_tensor(), expected)


@pytest.mark.parametrize("mode", ["staged", "direct"])
def test_seven_rows_on_three_ranks_are_followed_through_training_and_moves(mode):
    run_ranks(3, train_and_sync, free_address(), mode)


def sync_into_a_fresh_model(address, architecture):
    trained = models.shard(models.build(architecture, seed=1))
    for as_state in (lambda engine: engine, lambda engine: engine.state_dict()):
        engine = models.build(architecture, seed=2)
        with Publisher(trained, address) as publisher, Subscriber(as_state(engine), address) as subscriber:
            publisher.push(1)
            report = subscriber.pull(1)
            publisher.wait(1, readers=2)
        assert report.bytes == sum(parameter.nbytes for parameter in engine.parameters())
        assert torch.equal(models.logits(engine), models.logits(models.build(architecture, seed=1)))
        dist.barrier()


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "mixtral"])
def test_a_synced_model_equals_a_fresh_one(architecture):
    run_ranks(2, sync_into_a_fresh_model, free_address(), architecture)


def test_dtype_is_per_tensor_and_never_touches_integers():
    source = {"w": torch.randn(9), "bias": torch.randn(9), "count": torch.tensor([2**40 + 1])}
    target = {"w": torch.zeros(9).bfloat16(), "bias": torch.zeros(9), "count": torch.tensor([0])}
    with Publisher(source, "127.0.0.1:0", dtype=torch.bfloat16) as publisher:
        publisher.push(1)
        with Subscriber(target, publisher.address) as subscriber, pytest.raises(LayoutError, match="bias: rounded"):
            subscriber.pull()
    with Publisher(source, "127.0.0.1:0", dtype={"w": torch.bfloat16, "count": torch.bfloat16}) as publisher:
        publisher.push(1)
        with Subscriber(target, publisher.address) as subscriber:
            assert subscriber.pull().bytes == 9 * 2 + 9 * 4 + 8
    assert all(torch.equal(target[name], source[name].to(target[name].dtype)) for name in source)


def test_inference_tensors_can_be_filled():
    with torch.inference_mode():
        target = torch.zeros(70_000)
    with Publisher({"w": torch.ones(70_000)}, "127.0.0.1:0") as publisher:
        publisher.push(1)
        with Subscriber({"w": target}, publisher.address) as subscriber:
            subscriber.pull()
    assert target.all()
