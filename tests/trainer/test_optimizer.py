import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from shardwise import restore, save
from shardwise.rl.trainer.fsdp.optimizer import StreamedAdamW
from shardwise.rl.trainer.settings import OffloadSettings, OptimSettings
from tests.support import memory
from tests.support.processes import run_ranks

OPTIM = OptimSettings(lr=0.01, weight_decay=0.1)


def make(offload, folder, sizes=(37, 301, 1, 65)):
    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(*(nn.Linear(29, rows) for rows in sizes)))
    if offload is None:
        return model, torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1, fused=True)
    return model, StreamedAdamW(list(model.parameters()), OPTIM, offload, folder)


def advance(model, optimizer, *seeds):
    for seed in seeds:
        for parameter in model.parameters():
            parameter.grad = (parameter.detach() * (seed + 1)).sin()
        optimizer.step()
    return [parameter.full_tensor() for parameter in model.parameters()]


def compare_with_torch(offload, folder):
    assert all(map(torch.equal, advance(*make(offload, folder), 1, 2, 3), advance(*make(None, folder), 1, 2, 3)))
    _, optimizer = make(offload, folder)
    away, here = (sum(each.numel() for each in optimizer.moments(offloaded=flag)) for flag in (True, False))
    return away / (away + here)


@pytest.mark.parametrize(
    ("offload", "share"),
    [
        (OffloadSettings(), 0),
        (OffloadSettings("host", budget="9KiB"), 1),
        (OffloadSettings("disk", params="host", budget="50KiB"), 1),
        (OffloadSettings("disk", optimizer_fraction=0.8), 0.8),
        (OffloadSettings("none", params="host", budget=8), 0),
    ],
)
def test_every_tier_equals_torchs_adamw_bit_for_bit(tmp_path, offload, share):
    assert run_ranks(2, compare_with_torch, offload, tmp_path)[0] == pytest.approx(share, abs=0.06)


def restore_into_one_that_has_stepped(saved_tier, restored_tier, folder):
    model, optimizer = make(OffloadSettings(saved_tier, 0.5), folder)
    advance(model, optimizer, 1, 2, 3)
    save(folder / "checkpoint", model=model, optimizer=optimizer)
    expected = advance(model, optimizer, 4)

    model, optimizer = make(OffloadSettings(restored_tier), folder)
    advance(model, optimizer, 9)
    restore(folder / "checkpoint", model=model, optimizer=optimizer)
    assert [state["step"] for state in optimizer.state.values()] == [3] * 8
    assert all(map(torch.equal, advance(model, optimizer, 4), expected))


@pytest.mark.parametrize("tiers", [("host", "disk"), ("disk", "none"), ("none", "host")])
def test_every_step_is_three_after_a_restore(tmp_path, tiers):
    run_ranks(2, restore_into_one_that_has_stepped, *tiers, tmp_path)


def peak_with(tier, folder):
    advance(*make(OffloadSettings(tier), folder), 1)  # pages in torch's own code
    model, _ = make(None, folder, sizes=(400_000, 300_000))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    with memory.resident_rise() as rise:
        optimizer = StreamedAdamW(list(model.parameters()), OPTIM, OffloadSettings(tier, budget="16MiB"), folder)
        optimizer.step()
        optimizer.step()
        save(folder / tier, optimizer=optimizer, model=model, budget="8MiB", background=tier == "disk")
        restore(folder / tier, optimizer=optimizer, model=model, budget="8MiB")
    return rise.bytes / (2 * sum(parameter.nbytes for parameter in model.parameters()))


def test_moments_on_disk_stay_out_of_memory_also_while_they_are_saved_and_restored(tmp_path):
    assert run_ranks(1, peak_with, "none", tmp_path)[0] >= 1
    assert run_ranks(1, peak_with, "disk", tmp_path)[0] < 0.2
