"""A run's folder or a checkpoint as the next run's `model.path`. transformers and peft are the judges."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from shardwise import InputError
from shardwise.cli.main import main
from shardwise.journal.lock import FolderLock
from shardwise.run.export import ExportOptions, export
from tests.support.begun import begin, inputs_for

RELEASED = Path(__file__).parent.parent / "released" / "project"
TOKENS = torch.arange(3, 20)[None]
LORA = "lora.rank=2"


@pytest.fixture
def first(tmp_path):
    (tmp_path / "first").mkdir()
    return tmp_path / "first"


def pretrained(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def assert_same_logits(model, other, tolerance=0.0):
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS).logits, other(TOKENS).logits, rtol=0, atol=tolerance)


def exported(run, out, **options):
    export(run / "checkpoints" / "step-1", out, ExportOptions("float32", 1 << 20, **options))
    return out


@pytest.mark.parametrize("settings", [(), (LORA,)])
@pytest.mark.parametrize("source", ["run", "run/checkpoints/step-1", "copied out"])
def test_the_next_run_gets_the_trained_model_and_its_template(tmp_path, first, tiny, source, settings):
    (first / "own.jinja").write_text("Q: {{ messages[0].content }} A:")
    trained = begin(first, tiny(), f"data.template={first / 'own.jinja'}", *settings, update=0.02)
    shutil.copytree(first / "run/checkpoints/step-1", first / "copied out")
    inputs = inputs_for(tmp_path, first / source)
    assert inputs.renderer.text(inputs.train[0]) == "Q: 1+1=? A:"
    assert_same_logits(pretrained(inputs.model_folder), trained, 1e-5)


def test_a_run_of_the_first_release_serves(tmp_path):
    folder = inputs_for(tmp_path, RELEASED / "run").model_folder
    assert main(["export", str(RELEASED / "run"), str(tmp_path / "out")]) == 0
    assert_same_logits(pretrained(folder), pretrained(tmp_path / "out"))
    assert not torch.equal(pretrained(folder).lm_head.weight, pretrained(RELEASED / "model").lm_head.weight)


def test_adapters_on_a_run_export_after_that_is_deleted_and_their_own_folder_moved(tmp_path, first, tiny):
    begin(first, tiny(), update=0.02)
    trained = begin(tmp_path, first / "run", LORA, update=0.02)
    shutil.rmtree(first)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert_same_logits(pretrained(exported(moved, tmp_path / "merged", merge=True)), trained, 1e-5)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(exported(moved, tmp_path / "adapter"))
    assert_same_logits(adapted, trained, 1e-5)


def test_a_resume_keeps_its_model_and_a_new_start_takes_the_newest(tmp_path, first, tiny):
    earlier = begin(first, tiny(), update=0.02)
    begin(tmp_path, first / "run")
    shutil.rmtree(first / "run")
    later = begin(first, tiny(), update=0.05)
    assert_same_logits(pretrained(inputs_for(tmp_path, first / "run").model_folder), earlier, 1e-5)
    with pytest.raises(InputError, match="cannot be resumed, because it began with another model"):
        inputs_for(tmp_path, first / "run/checkpoints/step-1")
    assert_same_logits(pretrained(tmp_path / "run/base-model"), earlier, 1e-5)
    shutil.rmtree(tmp_path / "run/checkpoints")
    assert_same_logits(pretrained(inputs_for(tmp_path, first / "run").model_folder), later, 1e-5)


def test_a_whole_run_resumes_after_the_earlier_one_is_deleted(runs, first, tiny, monkeypatch):
    begin(first, tiny(), update=0.02)
    runs.train("second", f"model.path={first / 'run'}", "run.steps=1")
    shutil.rmtree(first)
    outcome = runs.main(["train", runs.root / "second/config.yaml", "run.steps=2"])
    assert outcome.code == 0 and "resuming from" in outcome.err, outcome.err
    monkeypatch.chdir(runs.root)
    assert inputs_for(runs.root, "first/run", "run.dir=second").model_folder == runs.root / "second/base-model"


def test_plan_and_a_dry_run_write_nothing(runs, first, tiny, capsys):
    begin(first, tiny(), LORA, "data.system=Be brief.")
    dry = runs.train("second", f"model.path={first / 'run'}", "run.dry=true")
    assert "1+1=?" in dry.out
    assert "was trained with data.system='Be brief.', which this config does not have" in dry.err
    assert main(["plan", "--json", f"model.path={first / 'run'}", f"run.dir={runs.root / 'second'}"]) == 0
    assert json.loads(capsys.readouterr().out)["parameters"] == pretrained(tiny()).num_parameters()
    assert not (runs.root / "second").exists()


def test_what_cannot_serve_is_refused_and_nothing_is_overwritten(tmp_path, first, tiny):
    begin(first, tiny())
    (tmp_path / "run/base-model").mkdir(parents=True)
    with pytest.raises(InputError, match=r"would overwrite .*base-model"):
        inputs_for(tmp_path, first / "run")
    (tmp_path / "run/base-model").rmdir()
    lock = FolderLock(tmp_path / "run")
    with pytest.raises(InputError, match="is in use"):
        inputs_for(tmp_path, first / "run")
    lock.release()
    shutil.rmtree(first / "run/checkpoints")
    with pytest.raises(InputError, match="has no checkpoint yet"):
        inputs_for(tmp_path, first / "run")
