"""Releases in block-scaled fp8 and in MXFP4: each rank dequantises its own boxes, to what transformers gives."""

import json
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file

from shardwise import InputError, Shard, load
from shardwise.weights.checkpoint import reading
from tests.support import memory, models
from tests.support.processes import Process, run_ranks
from tests.support.quantised import block_scaled, by_transformers, save_dequantised, save_release, spread
from tests.support.runs import Runs

SIZES = {"gpt_oss": {"intermediate_size": 96}, "qwen3_moe": {}, "deepseek_v3": {}}


@pytest.fixture(scope="module")
def releases(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("releases")
    return {name: save_release(tiny(name, **changes), root / name) for name, changes in SIZES.items()}


def load_sharded(releases, expected):
    """Returns, for each release, how many bytes of values and scales this rank read."""
    read = {}
    for name, folder in releases.items():
        for dtype in (torch.bfloat16, torch.float32):
            model = models.shard(models.on_meta(folder).to(dtype))
            with mock.patch.object(reading, "_read_box", wraps=reading._read_box) as read_box:
                load(model, folder, budget="1MiB")
            for key, parameter in model.named_parameters():
                whole = torch.from_numpy(expected[name, dtype][key]).to(dtype)
                assert torch.equal(parameter.to_local(), (*whole.chunk(3), whole[:0])[dist.get_rank()]), key
        read[name] = sum(box.numel * file.pieces[0].itemsize for (*_, file, box), _ in read_box.call_args_list)
    return read


def test_each_rank_dequantises_its_own_boxes_as_transformers_would(releases):
    expected = {
        (name, dtype): {key: each.float().numpy() for key, each in by_transformers(folder, dtype).state_dict().items()}
        for name, folder in releases.items()
        for dtype in (torch.bfloat16, torch.float32)
    }
    by_rank = run_ranks(3, load_sharded, releases, expected)
    for name, folder in releases.items():
        stored = sum(each.nbytes for each in models.tensors_in(folder).values() if each.dtype != torch.bfloat16)
        assert stored <= sum(read[name] for read in by_rank) < 1.15 * stored


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_boxes_that_cut_through_blocks_and_bytes(releases, prefix):
    for name, key, offset, size in [
        ("gpt_oss", "model.layers.1.mlp.experts.gate_up_proj", (1, 5, 3), (2, 42, 101)),
        ("gpt_oss", "model.layers.0.mlp.experts.down_proj", (2, 33, 7), (1, 1, 9)),
        ("qwen3_moe", "model.layers.1.self_attn.o_proj.weight", (3, 5), (27, 30)),
    ]:
        whole = by_transformers(releases[name]).get_parameter(key)
        part = torch.zeros(size[::-1]).permute(*reversed(range(len(size))))
        load({key: Shard(part, whole.shape, offset)}, f"{prefix}{releases[name]}", budget="8KiB")
        assert torch.equal(part, whole[tuple(slice(at, at + count) for at, count in zip(offset, size, strict=True))])


def save_matrix(folder, values, scales, **settings):
    save_file({"w.weight": values, **scales}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "fp8", **settings}}))


def test_short_last_blocks_follow_the_config_and_an_fp8_state_gets_the_stored_values(tmp_path):
    """DeepSeek-V3 has matrices of 576 rows. Here the scales would also divide the rows evenly, but wrongly."""
    values, scales = block_scaled(torch.randn(192, 300), (128, 128))
    save_matrix(tmp_path, values, {"w.weight_scale_inv": scales})
    load(state := {"w.weight": torch.zeros(192, 300)}, tmp_path)
    assert torch.equal(state["w.weight"], values.float() * spread(scales, (128, 128), (192, 300)))
    load(raw := {"w.weight": torch.zeros_like(values), "w.weight_scale_inv": torch.zeros_like(scales)}, tmp_path)
    assert torch.equal(raw["w.weight"].float(), values.float())
    save_matrix(tmp_path, values, {"w.weight_scale_inv": torch.tensor(0.3)}, weight_block_size=None)
    load(state, tmp_path)
    assert torch.equal(state["w.weight"], values.float() * 0.3)


@pytest.mark.parametrize(
    ("scales", "settings", "message"),
    [
        ({"w.weight_scale": torch.ones(1)}, {}, "w.weight is quantised with fp8, but not in blocks, and no file has"),
        ({"w.weight_scale_inv": torch.ones(3, 3)}, {}, r"shape \(3, 3\)\) cannot be the scales of w.weight"),
        ({"w.weight_scale_inv": torch.ones(1, 1)}, {"weight_block_size": [0, 8]}, r"weight_block_size is \[0, 8\]"),
        ({}, {"quant_method": "compressed-tensors"}, "is quantised with compressed-tensors"),
        ({}, {"expert_dtype": "fp4"}, "is quantised with fp4 experts"),
    ],
)
def test_what_cannot_be_dequantised_is_refused_by_name(tmp_path, scales, settings, message):
    save_matrix(tmp_path, torch.ones(8, 8).to(torch.float8_e4m3fn), scales, **settings)
    with pytest.raises(InputError, match=message):
        load({"w.weight": torch.zeros(8, 8)}, tmp_path)


def rise_of_loading(folder, name, shape, budget):
    state = {name: torch.ones(shape, dtype=torch.bfloat16)}
    load({name: Shard(torch.ones([min(each, 256) for each in shape]), shape, [0] * len(shape))}, folder)  # the code
    with memory.resident_rise() as rise:
        load(state, folder, budget=budget)
    assert not state[name].any()
    return rise.bytes


def test_dequantising_keeps_to_the_budget(tmp_path):
    """Whole, each tensor would take eight times the budget in fp32."""
    budget = 8 << 20
    save_matrix(
        tmp_path, torch.zeros(4096, 4096, dtype=torch.float8_e4m3fn), {"w.weight_scale_inv": torch.ones(32, 32)}
    )
    with Process() as process:
        assert process.call(rise_of_loading, tmp_path, "w.weight", (4096, 4096), budget) < budget
    blocks = torch.zeros(1, 4096, 128, 16, dtype=torch.uint8)
    tensors = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": blocks[..., 0].clone()}
    save_file(tensors, tmp_path / "model.safetensors")
    models.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    with Process() as process:
        assert process.call(rise_of_loading, tmp_path, "experts.down_proj", (1, 4096, 4096), budget) < budget


def exported(runs, name, *options):
    outcome = runs.main(["export", runs.root / "run", runs.root / name, *options])
    assert outcome.code == 0, outcome.err
    return runs.root / name


@pytest.mark.parametrize("name", ["qwen3_moe", pytest.param("gpt_oss", marks=pytest.mark.all_pairs)])
def test_a_run_is_that_of_the_dequantised_model_and_its_export_is_not_quantised(releases, tmp_path, name):
    runs, plain = Runs(tmp_path, releases[name]), save_dequantised(releases[name], tmp_path / "dequantised")
    settings = ["run.steps=2", "algorithm.kl_coef=0.05"]
    runs.train("run", *settings)
    runs.train("plain", *settings, f"model.path={plain}")
    assert runs.results("run") == runs.results("plain")

    load(trained := models.on_meta(plain), tmp_path / "plain" / "checkpoints" / "step-2")
    for dtype in ("float32", "bfloat16"):
        folder = exported(runs, dtype, f"--dtype={dtype}")
        assert "quant" not in (folder / "config.json").read_text()
        assert models.tensors_in(folder).keys() == models.tensors_in(plain).keys()
        for key, parameter in transformers.AutoModelForCausalLM.from_pretrained(folder).named_parameters():
            assert torch.equal(parameter, trained.get_parameter(key).to(getattr(torch, dtype)))


@pytest.mark.all_pairs
@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3"])
def test_adapters_train_on_a_quantised_base_and_merge_into_it(releases, tmp_path, name):
    runs = Runs(tmp_path, releases[name])
    runs.train("run", "lora.rank=3", "lora.targets=all-linear", "optim.lr=0.02", "run.steps=2", f"data.val={runs.data}")
    assert max(line["logprob_gap"] for line in runs.lines("run")) < 1e-4
    adapted = peft.PeftModel.from_pretrained(by_transformers(runs.model), exported(runs, "adapter"))
    merged = transformers.AutoModelForCausalLM.from_pretrained(exported(runs, "merged", "--merge"))
    torch.testing.assert_close(models.logits(merged), models.logits(adapted), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(models.logits(merged), models.logits(by_transformers(runs.model)), atol=1e-2)
    for subject, step in ((tmp_path / "run", 2), (tmp_path / "run" / "config.yaml", 0)):
        outcome = runs.main(["eval", subject, "--samples", tmp_path / f"samples-{step}.jsonl"])
        assert outcome.code == 0, outcome.err
        sample, judge = runs.lines(".", f"samples-{step}.jsonl")[0], merged if step else by_transformers(runs.model)
        prompt = sample["spans"][0]["tokens"]
        logits = judge(torch.tensor([prompt + sample["tokens"]])).logits[0, len(prompt) - 1 : -1, :47]
        assert logits.argmax(1).tolist() == sample["tokens"]
