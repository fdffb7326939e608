"""`shardwise plan` for large models, from their published dimensions alone."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch

from shardwise.cli.forecast import traffic
from shardwise.cli.forecast.summary import as_text, forecast
from shardwise.config import parsing
from shardwise.errors import InputError
from shardwise.run.footprint.layouts import Layouts, Outlines

RECIPE = Path(__file__).parents[2] / "examples" / "30b-moe-64k-16gpus.yaml"
DEVICE = 80 * 10**9
QWEN3_30B = {
    **{"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "vocab_size": 151936},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 262144},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
}
QWEN2_7B = {
    **{"model_type": "qwen2", "hidden_size": 3584, "num_hidden_layers": 28, "vocab_size": 152064},
    **{"num_attention_heads": 28, "num_key_value_heads": 4, "intermediate_size": 18944},
}
KIMI_K2 = {
    **{"model_type": "deepseek_v3", "hidden_size": 7168, "num_hidden_layers": 61, "vocab_size": 163840},
    **{"n_routed_experts": 384, "n_shared_experts": 1, "moe_intermediate_size": 2048, "intermediate_size": 18432},
    **{"first_k_dense_replace": 1, "num_attention_heads": 64, "num_key_value_heads": 64, "n_group": 1, "topk_group": 1},
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
DEEP_MIXTURE = {
    **{"model_type": "qwen3_moe", "hidden_size": 64, "num_hidden_layers": 24, "vocab_size": 90, "head_dim": 16},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 4, "moe_intermediate_size": 32},
    **{"num_experts_per_tok": 2, "intermediate_size": 96, "mlp_only_layers": [0, 7]},
}


def folder_with(root, dimensions, name="model"):
    (root / name).mkdir(exist_ok=True)
    (root / name / "config.json").write_text(json.dumps(dimensions))
    return root / name


def config_for(folder, *settings):
    values = parsing.read_arguments([*map(str, settings), f"model.path={folder}", "model.dtype=bfloat16"])
    return parsing.build({"data.train": ["-"], **values})


def plan(folder, *settings, device=DEVICE):
    return forecast(config_for(folder, *settings), has_data=False, bandwidth=10**9, device_memory=device)


def sizes(found, side="trainer"):
    return {item["what"]: item["nbytes"] for item in found["memory"] if item["side"] == side}


def test_the_recipe_for_64000_tokens_fits(tmp_path):
    folder = folder_with(tmp_path, QWEN3_30B)
    found = plan(folder, RECIPE)
    assert (found["parameters"], found["longest_sample"], found["devices"]) == (30_532_122_624, 64_000, 16)
    assert found["peak_device_bytes"] < 0.8 * DEVICE
    assert sum(sizes(found, "generator").values()) < 0.7 * DEVICE  # vLLM's share when it takes turns
    assert sizes(found)["weights"] == 4 * 30_532_122_624 // 16
    assert "activations of 16000 tokens" in sizes(found)
    assert "NOT RUN" in RECIPE.read_text()


def test_a_layout_that_does_not_fit_gets_one_that_does(tmp_path):
    folder = folder_with(tmp_path, {**QWEN3_30B, "num_hidden_layers": 12})
    given = [RECIPE, "trainer.cp=1", "generator.tp=1", "generator.replicas=16"]
    found = plan(folder, *given, device=DEVICE // 3)
    assert (found["fits"], found["remedy"]["devices"]) == (False, 16)
    assert {"trainer.cp", "generator.tp"} & found["remedy"]["settings"].keys()
    lines = as_text(found).splitlines()
    advised = lines[next(at for at, line in enumerate(lines) if "it fits on 16 devices" in line) + 1].split()
    again = plan(folder, *given, *advised, device=DEVICE // 3)
    assert (again["fits"], again["peak_device_bytes"]) == (True, found["remedy"]["peak_device_bytes"])


def test_it_says_when_nothing_fits(tmp_path):
    found = plan(folder_with(tmp_path, {**DEEP_MIXTURE, "num_hidden_layers": 1, "mlp_only_layers": []}), device=1000)
    assert (found["remedy"], "No layout was found" in as_text(found)) == (None, True)


@pytest.mark.parametrize(
    ("settings", "has_copies"),
    [
        ("trainer.ranks=6", False),
        ("trainer.ranks=8 trainer.ep=2 trainer.cp=2 generator.engine_args.enable_expert_parallel=true", False),
        ("trainer.ranks=8 trainer.tp=2 trainer.replicas=2", True),
        ("trainer.ranks=8 trainer.backend=megatron trainer.pp=2 trainer.tp=2 trainer.ep=2", True),
    ],
)
def test_one_layer_of_each_kind_gives_the_traffic_of_all(tmp_path, settings, has_copies):
    folder = folder_with(tmp_path, DEEP_MIXTURE)
    config = config_for(folder, *settings.split(), "generator.engine=vllm", "generator.tp=2", "generator.replicas=3")
    layouts = Layouts(Outlines.of(folder, config, torch.bfloat16), config)
    folded = traffic.forecast_traffic(layouts)
    with mock.patch.object(traffic, "MOST_LAYERS_PLANNED", 24):
        whole = traffic.forecast_traffic(layouts)
    assert (folded.received, folded.held, folded.model_bytes) == (whole.received, whole.held, whole.model_bytes)
    assert folded.held[0] == layouts.generator.weight_bytes()
    assert folded.sent == pytest.approx(whole.sent, rel=0.02)
    assert has_copies or folded.links == whole.links


def test_the_work_does_not_grow_with_the_layers(tmp_path):
    def pieces_planned(layers):
        folder = folder_with(tmp_path, {**DEEP_MIXTURE, "num_hidden_layers": layers})
        with mock.patch.object(traffic, "plan", wraps=traffic.plan) as planner:
            plan(folder, "trainer.ranks=4")
        return sum(len(call.args[1]) for call in planner.call_args_list)

    assert pieces_planned(40) == pieces_planned(10)


@pytest.mark.all_pairs
def test_a_trillion_parameters(tmp_path):
    folder = folder_with(tmp_path, KIMI_K2)
    given = [
        "trainer.ranks=64",
        "launch.colocate=true",
        "generator.engine=vllm",
        "generator.tp=8",
        "generator.replicas=8",
    ]
    found = plan(folder, *given)
    assert (found["parameters"] // 10**12, found["fits"], "takes hosts with" in as_text(found)) == (1, False, True)
    assert plan(folder, *given, *(f"{key}={value}" for key, value in found["remedy"]["settings"].items()))["fits"]


def test_ep_cp_and_stages_divide_what_they_should(tmp_path):
    folder = folder_with(tmp_path, {**QWEN3_30B, "num_hidden_layers": 4, "vocab_size": 1024})
    given = ["trainer.ranks=8", "rollout.max_new_tokens=30976"]
    plain, split = (sizes(plan(folder, *given, *more, device=None)) for more in ([], ["trainer.ep=4", "trainer.cp=4"]))
    assert (split["weights"], split["moments"]) == (plain["weights"], plain["moments"])
    assert 1 / 4 < split["gathered layers"] / plain["gathered layers"] < 1 / 3
    assert 1 / 4 < split["activations of 8000 tokens"] / plain["activations of 32000 tokens"] < 1 / 2
    found = plan(folder, *given, "trainer.backend=megatron", "trainer.pp=2", device=None)
    staged, half = sizes(found), found["parameters"] / 2
    assert staged["weights"] == pytest.approx(2 * half + 4 * half / 4, rel=1e-4)
    assert (staged["gradients"], staged["moments"]) == pytest.approx((4 * half, 8 * half / 4), rel=1e-4)
    with pytest.raises(InputError, match="must divide the 128 experts"):
        plan(folder, "trainer.ranks=3", "trainer.ep=3")


def test_the_critic_the_teacher_and_the_reward_model_count(tmp_path):
    small = {**QWEN2_7B, "num_hidden_layers": 2}
    folder, teacher = folder_with(tmp_path, small), folder_with(tmp_path, {**small, "num_hidden_layers": 6}, "teacher")
    others = [f"teacher.path={teacher}", f"reward=model:{folder}", "algorithm.advantage=gae"]
    found = plan(folder, "trainer.ranks=4", *others, "trainer.offload.reward_model=host", device=None)
    head, parameters = 152064 * 3584, found["parameters"]
    expected = {"teacher": 2 * plan(teacher, device=None)["parameters"], "reward model": 2 * (parameters - head)}
    expected |= {"critic's weights": 4 * (parameters - head), "critic's moments": 8 * (parameters - head)}
    assert {what: 4 * sizes(found)[what] for what in expected} == pytest.approx(expected, rel=1e-4)
    assert [item["place"] for item in found["memory"] if item["what"] == "reward model"] == ["host"]


@pytest.mark.parametrize(
    ("dimensions", "tp", "layer"), [(QWEN2_7B, 1, 2 * 18944 * 3584), (QWEN3_30B, 2, 128 * 3 * 768 * 2048 // 2)]
)
def test_a_quantised_vllm_takes_half_and_one_layer(tmp_path, dimensions, tp, layer):
    folder = folder_with(tmp_path, {**dimensions, "num_hidden_layers": 2})
    given = ["generator.engine=vllm", f"generator.tp={tp}"]
    plain = sizes(plan(folder, *given, device=None), "generator")
    quantised = sizes(plan(folder, *given, "generator.engine_args.quantization=fp8", device=None), "generator")
    embeddings = 2 * 2 * dimensions["vocab_size"] * dimensions["hidden_size"] // tp
    assert quantised["weights"] - embeddings == pytest.approx((plain["weights"] - embeddings) / 2, rel=2e-3)
    assert (quantised["a layer to be quantised"], quantised["that layer, quantised"]) == (2 * layer, layer)


def test_windows_and_recurrent_layers_shrink_the_cache(tiny):
    def cache(architecture):
        return sizes(plan(tiny(architecture), device=None), "generator")["KV cache of 64 x 1280 tokens"] // 64

    a_token = 2 * 32 * 2
    assert (cache("qwen2"), cache("gpt_oss")) == (2 * 1280 * a_token, (1280 + 6) * a_token)
    assert cache("qwen3_5_text") == 1280 * a_token + 4 * 16 * 8 * 4
