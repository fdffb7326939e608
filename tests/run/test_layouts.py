"""Load, train, sync, resume and export under tensor parallelism and hybrid sharding, and with LoRA."""

import peft
import pytest
import torch
import transformers

from shardwise import load
from tests.support import models
from tests.support.runs import Runs

EVEN = {"num_attention_heads": 4, "num_key_value_heads": 2}
LORA = ["lora.rank=3", "lora.alpha=5", "algorithm.kl_coef=0.05", "optim.lr=0.02"]


def assert_close_runs(runs, name, other):
    for line, expected in zip(runs.results(name), runs.results(other), strict=True):
        assert line == pytest.approx(expected, rel=5e-3, abs=2e-5)


@pytest.mark.parametrize(
    ("architecture", "changes", "first", "then"),
    [
        ("qwen3", EVEN, "trainer.ranks=4 trainer.tp=2", "trainer.ranks=4 trainer.replicas=2"),
        ("qwen3_moe", {**EVEN, "num_experts": 4}, "trainer.ranks=2", "trainer.ranks=4 trainer.tp=2 sync.mode=direct"),
        ("mixtral", {**EVEN, "num_local_experts": 4}, "trainer.ranks=4 trainer.tp=2 trainer.replicas=2", "run.seed=0"),
    ],
)
def test_any_layout_gives_the_run_of_one_rank(tmp_path, tiny, architecture, changes, first, then):
    compare_with_one_rank(tmp_path, tiny(architecture, **changes), first, then)


def compare_with_one_rank(tmp_path, model, first, then):
    """Two steps on the first layout, an export, and a third step on the other."""
    runs = Runs(tmp_path, model)
    runs.train("plain", "algorithm.kl_coef=0.05")
    runs.train("run", "algorithm.kl_coef=0.05", "run.steps=2", *first.split())
    assert runs.main(["export", tmp_path / "run", tmp_path / "out"]).code == 0
    load(trained := models.on_meta(runs.model), tmp_path / "run" / "checkpoints" / "step-2")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(exported.state_dict(), trained.state_dict(), rtol=0, atol=0)
    runs.train("run", "algorithm.kl_coef=0.05", *then.split())
    assert_close_runs(runs, "run", "plain")


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3_moe"])
def test_lora_moves_only_adapters_and_exports_both_ways(tmp_path, tiny, architecture):
    runs = Runs(tmp_path, tiny(architecture))
    outcome = runs.train("run", *LORA, "trainer.ranks=2", "run.memory_snapshot=true", f"data.val={runs.data}")
    lines, tensors = runs.lines("run"), runs.tensors("run")
    assert all("lora_" in name for name in tensors)
    assert lines[0]["sync/bytes"] == sum(each.nbytes for name, each in tensors.items() if "optimizer/" not in name)
    assert lines[0]["kl"] == 0 < lines[-1]["kl"]
    assert max(line["logprob_gap"] for line in lines) < 1e-4
    assert "reference model" not in outcome.err

    assert runs.main(["export", tmp_path / "run", tmp_path / "adapter"]).code == 0
    assert runs.main(["export", tmp_path / "run", tmp_path / "merged", "--merge", "--budget=4KiB"]).code == 0
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(models.logits(merged), models.logits(adapted), rtol=1e-4, atol=1e-4)
    sample = runs.lines("run", "samples/val-3.jsonl")[0]
    prompt = models.tokenizer()(sample["prompt"], add_special_tokens=False)["input_ids"]
    logits = merged(torch.tensor([prompt + sample["tokens"]])).logits[0, len(prompt) - 1 : -1, :47]
    assert logits.argmax(1).tolist() == sample["tokens"]
    assert not torch.allclose(models.logits(merged), models.logits(models.build(architecture)), atol=1e-2)


def test_lora_resumes_on_another_layout_and_colocated(runs):
    runs.train("plain", *LORA)
    runs.train("run", *LORA, "run.steps=1", "trainer.ranks=3")
    runs.train("run", *LORA, "launch.colocate=true")
    assert_close_runs(runs, "run", "plain")
    assert "the lora settings" in runs.attempt("run", *LORA, "lora.alpha=6").err
    assert "no linear layer 'query', only q_proj" in runs.attempt("other", *LORA, "lora.targets=query").err


def test_layers_that_peft_refuses_are_bad_input(tmp_path, tiny):
    outcome = Runs(tmp_path, tiny("mamba")).attempt("run", "lora.rank=2")
    assert (outcome.code, "lora.targets: peft refuses" in outcome.err) == (2, True)
