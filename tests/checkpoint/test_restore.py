"""Save on one layout, restore on another, and take the next step."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from shardwise import DeadlineError, InputError, LayoutError, flat_shards, restore, save
from shardwise.weights.checkpoint import manifest
from tests.support import states
from tests.support.processes import ranks, run_ranks

OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.01, amsgrad=True),
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.01, momentum=0.9),
    "nadam": lambda groups: torch.optim.NAdam(groups, lr=0.01),
    "adafactor": lambda groups: torch.optim.Adafactor(groups, lr=0.01),
}


class Job:
    def __init__(self, layout="plain", optimizer="adamw", seed=0):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(5, 14), nn.Tanh(), nn.Linear(14, 7))
        if layout == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        elif layout == "fsdp":
            fully_shard(model)
        elif layout == "fsdp+tp":
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
            parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
            fully_shard(model, mesh=mesh["data"])
        parameters = list(model.parameters())
        groups = [{"params": parameters[::2]}, {"params": parameters[1::2], "weight_decay": 0.3 + seed}]
        self.parts = {"model": model, "optimizer": (made := OPTIMIZERS[optimizer](groups))}
        self.parts["scheduler"] = torch.optim.lr_scheduler.MultiStepLR(made, [2, 4], 0.5)

    def advance(self, *steps):
        for step in steps:
            self.parts["optimizer"].zero_grad()
            self.parts["model"](torch.arange(10.0).view(2, 5).add(step).sin()).square().sum().backward()
            self.parts["optimizer"].step()
            self.parts["scheduler"].step()
        whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in self.parts["model"].parameters())
        return [each.tolist() for each in whole]


def save_and_go_on(path, layout, optimizer="adamw", background=False):
    job = Job(layout, optimizer)
    job.advance(1, 2, 3)
    pending = save(path, **job.parts, extra={"position": (3, math.inf)}, background=background)
    result = job.advance(4, 5)
    if pending:
        pending.wait()
    return result


def restore_and_go_on(path, layout, optimizer="adamw", stepped=False):
    job = Job(layout, optimizer, seed=1)
    job.advance(*[9] * stepped)
    job.parts["model"](torch.ones(2, 5)).sum().backward()  # the parameters still hold gradients
    assert restore(path, **job.parts) == {"position": (3, math.inf)}
    assert all(state.get("step", 3) == 3 for state in job.parts["optimizer"].state.values())
    assert isinstance(job.parts["scheduler"].milestones, Counter)
    return job.advance(4, 5)


LAYOUTS = [("plain", 1), ("ddp", 2), ("fsdp", 3), ("fsdp+tp", 4)]


@pytest.mark.parametrize(("layout", "size"), LAYOUTS)
def test_any_layout_restores_on_any_other(tmp_path, layout, size):
    expected = run_ranks(size, save_and_go_on, tmp_path / "c", layout, background=size % 2 == 0)[0]
    for index, (other, other_size) in enumerate(LAYOUTS):
        result = run_ranks(other_size, restore_and_go_on, tmp_path / "c", other, stepped=index % 2)[0]
        torch.testing.assert_close(result, expected, rtol=0, atol=0 if other == layout else 1e-6)


@pytest.mark.parametrize("stepped", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_any_optimizer_goes_on_bit_for_bit(tmp_path, optimizer, stepped):
    expected = save_and_go_on(tmp_path, "plain", optimizer)
    assert restore_and_go_on(tmp_path, "plain", optimizer, stepped) == expected


class Mixed(torch.optim.Optimizer):
    """Keeps fp32 state for bf16 weights, and its step in the group and in an inner optimizer."""

    def __init__(self, parameters):
        super().__init__(parameters, {"step": 0})
        self.inner_step = 0

    def step(self):
        self.param_groups[0]["step"] += 1
        self.inner_step += 1
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["master"] = torch.full(parameter.shape, 1 + self.inner_step * 1e-5)

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.inner_step = self.param_groups[0]["step"]


@pytest.mark.parametrize("steps", [0, 1])
def test_steps_in_groups_and_fp32_state_of_bf16_weights(tmp_path, steps):
    def stepped(count):
        model = nn.Linear(2, 2).bfloat16()
        optimizer = Mixed(model.parameters())
        for _ in range(count):
            optimizer.step()
        return {"model": model, "optimizer": optimizer}

    save(tmp_path, **stepped(3))
    restore(tmp_path, **(parts := stepped(steps)))
    assert parts["optimizer"].param_groups[0]["step"] == parts["optimizer"].inner_step == 3
    assert torch.equal(parts["optimizer"].state[parts["model"].bias]["master"], torch.full((2,), 1 + 3e-5))


def save_masters(path, differ):
    master = torch.full((3,), 1.0 + differ * dist.get_rank(), requires_grad=True)
    save(path, optimizer=torch.optim.SGD([master]))


def test_masters_outside_the_model_are_saved_unless_they_are_undeclared_shards(tmp_path):
    run_ranks(2, save_masters, tmp_path, differ=False)
    restore(tmp_path, optimizer=torch.optim.SGD([master := torch.zeros(3, requires_grad=True)]))
    assert master.tolist() == [1, 1, 1]
    with pytest.raises(InputError, match="differs between ranks"):
        run_ranks(2, save_masters, tmp_path, differ=True)


def test_random_generators_go_on_where_they_were(tmp_path):
    def draws():
        return torch.rand(1).item(), random.random(), np.random.rand()  # noqa: NPY002

    job = Job()
    save(tmp_path, **job.parts)
    expected = draws()
    restore(tmp_path, model=job.parts["model"])
    assert draws() != expected
    restore(tmp_path, **job.parts)
    assert draws() == expected


def save_flat_ranges(path):
    state = {}
    for name, shape in states.SHAPES.items():
        flat = states.full(name).flatten()
        start, stop = (len(flat) * (dist.get_rank() + end) // dist.get_world_size() for end in (0, 1))
        state[name] = flat_shards(flat[start:stop], shape, start)
    save(path, state=state | {"nothing": torch.zeros(0, 4)} | {f"replica{n}": torch.ones(1 << 18) for n in range(6)})


def test_flat_ranges_restore_as_boxes_and_replicas_are_written_once(tmp_path):
    run_ranks(3, save_flat_ranges, tmp_path)
    restore(tmp_path, state=(state := states.make("columns", 1, 2)), budget=64)
    assert states.wrong_names(state, 0) == []
    files = [load_file(path) for path in tmp_path.glob("*.safetensors")]
    assert [sum(name.startswith("replica") for name in file) for file in files] == [2, 2, 2]
    assert sum(each.numel() for file in files for each in file.values()) == states.elements(states.make("whole")) + (
        6 << 18
    )
    assert manifest.read(tmp_path).ranks == 3


def test_what_does_not_match_is_refused_and_nothing_changes(tmp_path):
    save_and_go_on(tmp_path / "sgd", "plain", "sgd")
    save(tmp_path / "weights", model=Job().parts["model"])
    job = Job(seed=1)
    before = job.advance()
    for name, parts, message in [
        ("sgd", job.parts, "another kind of optimizer"),
        ("weights", job.parts, "without a scheduler"),
        ("weights", {**job.parts, "scheduler": None}, "no optimizer state for 0.weight"),
        ("weights", {"model": job.parts["model"], "state": {"absent": torch.ones(1)}}, "absent"),
    ]:
        with pytest.raises(LayoutError, match=message):
            restore(tmp_path / name, **parts)
    assert job.advance() == before
    with pytest.raises(InputError, match=r"extra\['f'\]: a function is not plain data"):
        save(tmp_path / "other", **job.parts, extra={"f": save})


def save_alone(path):
    save(path, state={"w": torch.ones(1)}, timeout=0.2)


def test_a_rank_that_does_not_call_is_named(tmp_path):
    with ranks(2) as processes, pytest.raises(DeadlineError, match="rank 1 did not take part"):
        processes[0].call(save_alone, tmp_path)
