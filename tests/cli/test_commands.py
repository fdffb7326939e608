import json
import shutil

import pytest
import torch
import transformers
from safetensors import safe_open

from shardwise import load
from tests.support import models
from tests.support.runs import PROMPTS, Runs


def test_a_dry_run_prints_every_row_and_reads_no_weights(tmp_path, tiny):
    runs = Runs(tmp_path, shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")))
    outcome = runs.train("run", "run.dry=true", "data.system=hi", "data.template_options.enable_thinking=true")
    rows = [json.loads(line) for line in outcome.out.splitlines()]
    assert rows == [{"prompt": f"<bos>s:hi\nu:{prompt}\na:think", "answer": "7"} for prompt in PROMPTS]
    assert not (tmp_path / "run").exists()
    assert "has no safetensors files" in runs.attempt("run").err


@pytest.mark.parametrize(
    ("row", "setting", "message"),
    [
        ({"prompt": "x" * 200}, "run.seed=0", "line 8: a prompt of 206 tokens is longer than the 91 tokens"),
        ({"prompt": "x"}, "reward=exact_match", "line 8: the reward exact_match needs an answer"),
        ({"prompt": "x", "answer": "none"}, "reward=last_number", "line 8: the reward last_number needs a number"),
        ({"prompt": [{"role": "user", "content": "x"}]}, "data.template=raw", "line 8: chat messages need a template"),
    ],
)
def test_a_bad_row_is_refused_before_anything_starts(runs, row, setting, message):
    with runs.data.open("a") as file:
        file.write(json.dumps(row))
    outcome = runs.attempt("run", setting)
    assert (outcome.code, outcome.out, (runs.root / "run").exists()) == (2, "", False)
    assert message in outcome.err


def names_in(folder):
    return {name for path in folder.glob("*.safetensors") for name in safe_open(path, "pt").keys()}  # noqa: SIM118


@pytest.mark.parametrize("architecture", ["llama", "mixtral", "granitemoe", "gpt_neox"])
def test_an_export_is_the_trained_model_in_the_form_of_the_original(tmp_path, tiny, architecture):
    runs, out = Runs(tmp_path, tiny(architecture)), tmp_path / "out"
    runs.train("run", "trainer.ranks=3")
    assert runs.main(["export", tmp_path / "run", out, "--budget", "2KiB", "--file-size", "100KB"]).code == 0
    trained = models.on_meta(runs.model)
    load(trained, tmp_path / "run" / "checkpoints" / "step-3")
    exported = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert torch.equal(models.logits(exported), models.logits(trained))
    assert not torch.equal(models.logits(exported), models.logits(models.build(architecture)))
    assert names_in(out) == names_in(runs.model)
    assert len(list(out.glob("*.safetensors"))) > 1
    assert exported.generation_config.eos_token_id == [1, 2]
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == models.CHAT_TEMPLATE


def test_an_export_takes_the_chosen_dtype_and_overwrites_nothing(runs):
    runs.train("run")
    checkpoint = shutil.copytree(runs.root / "run" / "checkpoints" / "step-3", runs.root / "copied")
    assert "no tokenizer" in runs.main(["export", checkpoint, runs.root / "out", "--dtype", "bfloat16"]).err
    exported = transformers.AutoModelForCausalLM.from_pretrained(runs.root / "out")
    assert torch.equal(exported.model.norm.weight, runs.tensors("run")["model.norm.weight"].bfloat16())
    assert runs.main(["export", checkpoint, runs.root / "out"]).code == 2
    assert runs.main(["export", runs.root / "absent", runs.root / "other"]).code == 2
