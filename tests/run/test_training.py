import json

import pytest
import torch
import yaml

from tests.support.runs import REWARDS, Runs

CONTRACT_KEYS = {
    *("step", "reward/mean", "loss", "grad_norm", "lr", "logprob_gap", "sync/bytes", "tokens/generated"),
    *("time/step", "time/generate", "time/train", "time/sync", "memory/train/host", "memory/generate/device"),
}


def test_reward_rises_and_the_folder_is_complete(runs):
    settings = ["run.steps=25", "rollout.n=6", f"data.val={runs.data}", "val.every=10", "run.memory_snapshot=true"]
    outcome = runs.train("run", *settings)
    lines, validation, folder = runs.lines("run"), runs.lines("run", "validation.jsonl"), runs.root / "run"
    assert [line["step"] for line in lines] == list(range(1, 26))
    assert all(line.keys() >= CONTRACT_KEYS and line["logprob_gap"] < 1e-5 for line in lines)
    assert [line["lr"] for line in lines[:3]] == [1.5e-3, 3e-3, 3e-3]
    assert [line["step"] for line in validation] == [0, 10, 20, 25]
    assert validation[-1]["val/reward/mean"] > validation[0]["val/reward/mean"] + 1
    assert lines[9]["val/reward/mean"] == validation[1]["val/reward/mean"]
    assert {sample["version"] for sample in runs.lines("run", "samples/step-7.jsonl")} == {6}
    assert yaml.safe_load((folder / "config.yaml").read_text())["optim"]["lr"] == 3e-3
    assert "<polyline" in (folder / "report.html").read_text()
    assert "moments; to lower it: trainer.offload.optimizer" in (folder / "memory.txt").read_text()
    assert "validation reward" in outcome.out
    assert "step 25/25" in outcome.err
    assert runs.main(["train", folder / "config.yaml"]).code == 0
    assert runs.lines("run") == lines


@pytest.mark.parametrize(
    "setting",
    ["generator.replicas=2", "generator.replicas=4", "generator.batch=2", "sync.mode=direct", "scoring.workers=2"],
)
@pytest.mark.one_in(2)
def test_how_samples_are_made_does_not_change_the_run(runs, undisturbed, setting):
    results, tensors = undisturbed()
    runs.train("run", setting)
    torch.testing.assert_close(runs.tensors("run"), tensors, rtol=0, atol=0)
    replicas = int(setting[-1]) if "replicas" in setting else 1
    assert runs.results("run")[0]["sync/bytes"] == replicas * results[0]["sync/bytes"]


def test_another_seed_is_another_run(runs, undisturbed):
    runs.train("run", "run.seed=1")
    assert runs.results("run")[0]["loss"] != undisturbed()[0][0]["loss"]


@pytest.mark.parametrize("ranks", [2, 3])
def test_more_ranks_give_the_same_run_within_rounding(undisturbed, ranks):
    for line, expected in zip(undisturbed(f"trainer.ranks={ranks}")[0], undisturbed()[0], strict=True):
        assert line == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gemma2", "gpt2", "gpt_neox", "gpt_oss", "mamba"])
@pytest.mark.one_in(2)
def test_other_architectures_train_and_the_trainer_reproduces_their_logprobs(tmp_path, tiny, architecture):
    runs = Runs(tmp_path, tiny(architecture))
    outcome = runs.train("run", "trainer.ranks=2", "algorithm.kl_coef=0.1")
    lines = runs.lines("run")
    assert all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0 for line in lines)
    assert lines[0]["kl"] == 0 < lines[-1]["kl"]
    assert "no cache" not in outcome.err


@pytest.mark.parametrize("mode", ["staged", "direct"])
def test_bfloat16_computes_in_it_and_keeps_fp32_masters(runs, undisturbed, mode):
    runs.train("run", "model.dtype=bfloat16", "trainer.ranks=2", f"sync.mode={mode}", "algorithm.kl_coef=0.1")
    lines, weight = runs.lines("run"), runs.tensors("run")["model.norm.weight"]
    assert all(line["logprob_gap"] < 0.02 for line in lines)
    assert lines[0]["sync/bytes"] == undisturbed()[0][0]["sync/bytes"] // (2 if mode == "staged" else 1)
    assert not torch.equal(weight, weight.bfloat16().float())


def test_several_updates_a_step_are_clipped(runs):
    runs.train("run", "algorithm.mini_batches=3", "algorithm.epochs=2", "optim.lr=0.02", "trainer.ranks=2")
    assert all(line["clip_fraction"] > 0 and line["logprob_gap"] < 1e-5 for line in runs.lines("run"))
    assert runs.tensors("run")["optimizer/step/model.norm.weight"] == 3 * 3 * 2


def test_rows_with_the_same_prompt_are_separate_groups(runs):
    runs.data.write_text("".join(json.dumps({"prompt": "same", "score": score}) + "\n" for score in (0, 1)))
    runs.train("run", f"reward={REWARDS}:by_row", "rollout.prompts=2")
    for line in runs.lines("run"):
        assert (line["reward/mean"], line["loss"], line["grad_norm"]) == (0.5, 0, 0)
        assert 0 < line["logprob_gap"] < 1e-5


def test_stop_strings_end_a_completion_and_text_stays_text(runs):
    runs.data.write_text(json.dumps({"prompt": "<script>alert(1)</script>"}) + "\n")
    runs.train("run", "rollout.stop=[a, b, c]", f"reward={REWARDS}:with_alarm", "data.template=raw")
    samples = runs.lines("run", "samples/step-1.jsonl")
    assert "stop" in {sample["stop_reason"] for sample in samples}
    assert not any(set("abc") & set(sample["completion"]) for sample in samples)
    assert "&lt;script&gt;" in (runs.root / "run" / "report.html").read_text()
    assert "<script>" not in (runs.root / "run" / "report.html").read_text()


def test_the_last_few_and_the_best_checkpoints_are_kept(runs):
    runs.train(
        "run",
        "run.steps=6",
        "checkpoint.every=1",
        "checkpoint.keep=2",
        "optim.lr=0",
        f"data.val={runs.data}",
        "val.every=2",
    )
    assert runs.steps_saved("run") == [2, 5, 6]


def test_checkpoints_can_be_due_by_minutes(runs):
    runs.train("timed", "checkpoint.every=0", "checkpoint.minutes=1e-9")
    runs.train("last", "checkpoint.every=0", "checkpoint.minutes=60")
    assert (runs.steps_saved("timed"), runs.steps_saved("last")) == ([1, 2, 3], [3])
