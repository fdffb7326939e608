"""`shardwise train` in the main environment, with vLLM in this one."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.support import models
from tests.vllm.support import python_for_images

MAIN = Path(__file__).parents[2] / ".venv" / "bin" / "shardwise"
VLLM = ["generator.engine=vllm", f"generator.python={sys.executable}"]


def shardwise(runs, host, command, *settings):
    arguments = runs.arguments("run", *VLLM, *settings)[1:]
    return subprocess.run(host.command(MAIN, command, *arguments), capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    "settings",
    [
        "launch.colocate=true sync.mode=direct trainer.ranks=2 generator.engine_args.max_num_seqs=5",
        pytest.param("generator.replicas=2 generator.tp=2 model.context=40000", marks=pytest.mark.all_pairs),
        pytest.param("lora.rank=4 optim.lr=0.02 model.dtype=bfloat16", marks=pytest.mark.all_pairs),
    ],
)
def test_a_run_learns_and_moves_the_planned_bytes(runs, host, settings):
    before, settings = host.packets_with_no_route(), ["run.steps=12", "rollout.n=6", *settings.split()]
    result = shardwise(runs, host, "train", *settings)
    assert result.returncode == 0, result.stderr
    lines = runs.lines("run")
    assert max(line["logprob_gap"] for line in lines) < (0.05 if "model.dtype=bfloat16" in settings else 1e-4)
    assert sum(line["reward/mean"] for line in lines[-3:]) > sum(line["reward/mean"] for line in lines[:3]) + 1
    assert lines[0]["sync/bytes"] == json.loads(shardwise(runs, host, "plan", "--json", *settings).stdout)["sync_bytes"]
    assert host.packets_with_no_route() == before


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.all_pairs)])
def test_prompts_with_images(runs, tiny, host, tp):
    python = python_for_images(runs.root)
    for name, size in (("a.png", (56, 112)), ("b.png", (140, 84))):
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8)).save(runs.root / name)
    runs.data.write_text("prompt,image\nwhat is <image>?,a.png\nwhat is <image>?,b.png\nno picture,\n")
    settings = [f"model.path={tiny('qwen2_5_vl')}", f"generator.python={python}", f"generator.tp={tp}"]
    result = shardwise(runs, host, "train", *settings)
    assert result.returncode == 0, result.stderr
    assert all(line["logprob_gap"] < 1e-4 < line["grad_norm"] for line in runs.lines("run"))


def save_qwen3_next(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 64, "head_dim": 32}
    sizes |= {"shared_expert_intermediate_size": 64, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 4, "num_experts_per_tok": 2}
    counts |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_hidden_layers": 2, "vocab_size": 90}
    layers = ["linear_attention", "full_attention"]
    config = transformers.Qwen3NextConfig(**sizes, **counts, layer_types=layers, eos_token_id=1)
    torch.manual_seed(0)
    transformers.Qwen3NextForCausalLM(config).bfloat16().save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("architecture", ["glm4_moe", pytest.param("qwen3_next", marks=pytest.mark.all_pairs)])
def test_a_model_that_vllm_keeps_partly_in_float32_trains_in_bfloat16(runs, tiny, host, architecture):
    if architecture == "qwen3_next":
        folder = save_qwen3_next(runs.root / "model")
    else:
        folder = tiny(architecture, intermediate_size=128, moe_intermediate_size=64)
    result = shardwise(runs, host, "train", f"model.path={folder}", "model.dtype=bfloat16")
    assert result.returncode == 0, result.stderr
    assert max(line["logprob_gap"] for line in runs.lines("run")) < 0.05


@pytest.mark.all_pairs
def test_a_healthy_bfloat16_setting_passes_every_check(runs, host):
    result = shardwise(runs, host, "check", "model.dtype=bfloat16")
    assert (result.returncode, result.stdout.count("pass")) == (0, 6), result.stdout + result.stderr


@pytest.mark.all_pairs
def test_an_argument_that_vllm_refuses_is_bad_input(runs, host):
    result = shardwise(runs, host, "train", "generator.engine_args.max_seqs=5")
    assert (result.returncode, "max_seqs" in result.stderr, "Traceback" in result.stderr) == (2, True, False)
