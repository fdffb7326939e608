import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.distributed.fsdp import fully_shard

from shardwise import InputError, LayoutError, load
from tests.support import memory, models, states
from tests.support.processes import run_ranks


def load_sharded(folder, emptied):
    model = models.shard(models.on_meta(folder))
    if emptied:
        for buffer in model.to_empty(device="cpu").buffers():
            buffer.fill_(3)
    load(model, folder, budget="4KiB")
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(
        {name: each.full_tensor() for name, each in model.named_parameters()},
        dict(expected.named_parameters()),
        rtol=0,
        atol=0,
    )
    assert torch.equal(models.logits(model), models.logits(expected))


@pytest.mark.parametrize(
    ("architecture", "emptied"),
    [
        ("llama", True),
        ("gemma", True),
        ("gemma", False),
        ("qwen3_moe", False),
        ("mixtral", True),
        ("gpt_oss", False),
        # Their files are renamed, stacked under another name, joined and split on the way in.
        *((name, False) for name in models.available("gpt_neox", "granitemoe", "olmo_hybrid", "sarvam_moe")),
    ],
)
@pytest.mark.one_in(2)
def test_a_sharded_model_equals_from_pretrained(tiny, architecture, emptied):
    run_ranks(3, load_sharded, tiny(architecture), emptied)


def test_the_test_models_have_separate_experts_in_many_files(tiny):
    homes = json.loads((tiny("qwen3_moe") / "model.safetensors.index.json").read_text())["weight_map"]
    assert "model.layers.0.mlp.experts.2.up_proj.weight" in homes
    assert len(set(homes.values())) > 1


def test_ties_and_the_base_prefix_are_understood(tiny, tmp_path):
    model = models.on_meta(tiny())
    load(model, tiny())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.model.save_pretrained(tmp_path)
    untied = models.on_meta(tiny()).to_empty(device="cpu")
    load(untied, tmp_path)
    assert torch.equal(models.logits(untied), models.logits(models.build()))


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.parametrize("layout", ["rows", "columns", "fused", "interleaved"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_the_wanted_boxes_are_read(tmp_path, layout, dtype):
    save_file({name: states.full(name) for name in states.SHAPES}, tmp_path / "any.safetensors")
    state = states.make(layout, 1, 3, dtype)
    load(state, tmp_path, budget=100)
    before = bytes_read()
    load(states.fill(state, 1), tmp_path)
    assert bytes_read() - before < 4 * states.elements(state) + 20_000
    assert states.wrong_names(state, 0) == []


def measured_load(folder, rows):
    with torch.device("meta"):
        model = fully_shard(nn.Linear(4096, rows, bias=False))
    with memory.resident_rise() as rise:
        load(model, folder / f"{rows}.safetensors", budget="8MiB")
    assert (model.weight.to_local() == 1).all()
    return rise.bytes - model.weight.to_local().nbytes


def measured_after_warm_up(folder):
    measured_load(folder, 1024)
    return measured_load(folder, 12288)


def test_a_ranks_peak_is_its_shards_plus_the_budget(tmp_path):
    for rows in (1024, 12288):
        save_file({"weight": torch.ones(rows, 4096, dtype=torch.bfloat16)}, tmp_path / f"{rows}.safetensors")
    assert max(run_ranks(2, measured_after_warm_up, tmp_path)) <= 8 << 20


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 1), "is truncated"),
        (lambda path: os.truncate(path, 3), "not a whole safetensors file"),
        (lambda path: path.write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"shape", b"shapx")), "malformed"),
        (lambda path: path.unlink(), "No such file"),
    ],
)
def test_a_bad_file_is_named(tiny, tmp_path, damage, message):
    folder = shutil.copytree(tiny("qwen3_moe"), tmp_path / "model")
    damage(file := max(folder.glob("*.safetensors")))
    with pytest.raises(InputError, match=f"{file}.*{message}"):
        load(models.on_meta(folder), folder)


def test_nothing_is_written_unless_everything_is_there(tiny):
    state = {
        "model.norm.weight": torch.zeros(64),
        "model.absent": torch.zeros(1),
        "model.embed_tokens.weight": torch.zeros(3),
    }
    with pytest.raises(LayoutError, match=r"(?s)model\.absent.*embed_tokens\.weight: shape"):
        load(state, tiny())
    assert not state["model.norm.weight"].any()


def test_a_buffer_that_nobody_can_compute_is_refused(tmp_path):
    save_file({}, tmp_path / "model.safetensors")
    model = nn.Module()
    model.register_buffer("table", torch.empty(3, device="meta"), persistent=False)
    with pytest.raises(LayoutError, match="no file holds the buffers table"):
        load(model, tmp_path)


def save_with_torch(folder):
    model = models.shard(models.build("mixtral", seed=4))
    transposed = torch.arange(12.0).view(3, 4).t()
    dcp.save({"app": {"model": model.state_dict(), "odd": transposed, "epoch": 3}}, checkpoint_id=folder)
    dist.barrier()


def test_a_folder_of_torchs_own_checkpoints_loads(tiny, tmp_path):
    run_ranks(2, save_with_torch, tmp_path)
    model, odd = models.on_meta(tiny("mixtral")), torch.zeros(4, 3)
    load(model, tmp_path, budget="2KiB")
    load({"odd": odd}, tmp_path)
    assert torch.equal(models.logits(model), models.logits(models.build("mixtral", seed=4)))
    assert torch.equal(odd, torch.arange(12.0).view(3, 4).t())


def test_its_pickle_may_name_only_its_own_records(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(os.getcwd))
    with pytest.raises(InputError, match="getcwd, which has no place"):
        load({"w": torch.zeros(1)}, tmp_path)
