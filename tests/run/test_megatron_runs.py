"""Whole runs and commands with `trainer.backend=megatron`, beside the same ones on FSDP2."""

import json

import pytest
import torch
import transformers

from shardwise import load
from tests.run.test_layouts import EVEN, assert_close_runs
from tests.run.test_signals import FORKING, PPO
from tests.support import megatron, models
from tests.support.backends import MEGATRON
from tests.support.runs import Runs

PIPELINE = (MEGATRON, "trainer.ranks=2", "trainer.pp=2")


def on_megatron(runs, name, *settings, command="train"):
    outcome = runs.main([command, *runs.arguments(name, *settings)[1:]], prepare=megatron.without_cuda)
    assert outcome.code == 0, outcome.out + outcome.err
    assert "Warning" not in outcome.err
    return outcome


def assert_export_is_the_checkpoint(runs, name, step):
    assert runs.main(["export", runs.root / name, runs.root / "out", "--dtype=float32"]).code == 0
    load(trained := models.on_meta(runs.model), runs.root / name / "checkpoints" / f"step-{step}")
    exported = transformers.AutoModelForCausalLM.from_pretrained(runs.root / "out")
    assert torch.equal(models.logits(exported), models.logits(trained))


@pytest.mark.parametrize(
    ("architecture", "changes", "settings", "layout"),
    [
        ("llama", {}, "algorithm.kl_coef=0.05", "trainer.ranks=2 trainer.pp=2 launch.colocate=true sync.mode=direct"),
        pytest.param(
            "mixtral",
            {**EVEN, "num_local_experts": 4},
            "trainer.replay_routing=true rollout.top_p=0.8 model.packing=false",
            "trainer.ranks=4 trainer.tp=2 trainer.ep=2 launch.colocate=true checkpoint.background=true",
            marks=pytest.mark.all_pairs,
        ),
        pytest.param(
            "qwen2", {}, "algorithm.loss=sft sft.rows=4", "trainer.offload.optimizer=host", marks=pytest.mark.all_pairs
        ),
    ],
)
def test_a_run_goes_from_fsdp2_to_megatron_and_back(tmp_path, tiny, architecture, changes, settings, layout):
    runs, settings = Runs(tmp_path, tiny(architecture, **changes)), settings.split()
    runs.train("plain", *settings, "run.steps=5")
    runs.train("run", *settings, "run.steps=1")
    on_megatron(runs, "run", *settings, MEGATRON, *layout.split(), "run.memory_snapshot=true")
    assert_export_is_the_checkpoint(runs, "run", 3)
    runs.train("run", *settings, "run.steps=5")
    assert_close_runs(runs, "run", "plain")


def test_what_cannot_run_is_refused_before_any_weights_load(runs, tiny):
    outcome = runs.attempt("run", *PIPELINE, f"model.path={tiny('gemma')}")
    assert (outcome.code, "and not gemma" in outcome.err) == (2, True)
    assert not (runs.root / "scratch" / "trainer rank 0").exists()
    outcome = runs.attempt("run", MEGATRON)
    assert (outcome.code, "needs NVIDIA GPUs" in outcome.err, "Traceback" in outcome.err) == (2, True, False)


@pytest.mark.all_pairs
def test_agents_a_critic_and_a_teacher_work_beside_it(runs, tiny):
    (runs.root / "agent.py").write_text(FORKING)
    settings = [*PPO, f"teacher.path={tiny('qwen3')}", f"agent.rollout={runs.root}/agent.py:forking"]
    runs.train("plain", *settings)
    on_megatron(runs, "run", *settings, *PIPELINE, "run.steps=2", "launch.colocate=true")
    on_megatron(runs, "run", *settings, MEGATRON, "trainer.ranks=2", "trainer.tp=2")
    assert_close_runs(runs, "run", "plain")


@pytest.mark.all_pairs
def test_a_bfloat16_run_resumes_bit_for_bit_and_moves_the_planned_bytes(tmp_path, tiny):
    runs = Runs(tmp_path, tiny("qwen3_moe", **EVEN, num_experts=4, tie_word_embeddings=True))
    settings = [MEGATRON, "trainer.ranks=4", "trainer.pp=2", "trainer.ep=2", "model.dtype=bfloat16"]
    settings += ["launch.colocate=true", f"data.val={runs.data}", "val.every=1"]
    settings += ["trainer.offload.optimizer=host", "trainer.offload.optimizer_fraction=0.5"]
    on_megatron(runs, "plain", *settings)
    on_megatron(runs, "run", *settings, "run.steps=2")
    on_megatron(runs, "run", *settings)
    assert runs.results("run") == runs.results("plain")
    assert max(line["logprob_gap"] for line in runs.lines("run")) < 0.05
    weights = runs.tensors("run")["model.embed_tokens.weight"]
    assert not torch.equal(weights, weights.bfloat16().float())  # the masters were saved
    planned = runs.main(["plan", "--json", *runs.arguments("run", *settings)[1:]])
    assert json.loads(planned.out)["sync_bytes"] == runs.lines("run")[0]["sync/bytes"]
    evaluated = json.loads(runs.main(["eval", runs.root / "run"]).out)
    assert evaluated["val/reward/mean"] == runs.lines("run", "validation.jsonl")[-1]["val/reward/mean"]


@pytest.mark.all_pairs
def test_every_check_passes(tmp_path, tiny):
    runs = Runs(tmp_path, tiny("qwen3_moe", **EVEN, num_experts=4))
    layout = [MEGATRON, "trainer.ranks=4", "trainer.pp=2", "trainer.ep=2"]
    outcome = on_megatron(runs, "run", *layout, "rollout.top_p=0.8", "algorithm.mask_truncated=true", command="check")
    assert outcome.out.count("pass") == 6
