"""`shardwise eval` of a model, a run and a checkpoint."""

import json
import shutil
import sys

import pytest
import torch
import transformers

from shardwise.run import evaluation
from tests.support.begun import begin

SAMPLED = ("val.temperature=1", "val.n=2", "run.steps=2", "optim.lr=0.03")


def evaluated(runs, *arguments, prepare=None):
    outcome = runs.main(["eval", *arguments], prepare)
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)


def state_of(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("settings", [(), ("lora.rank=2", "model.dtype=bfloat16")])
def test_a_run_repeats_its_validation_and_stays_unchanged(runs, settings):
    template, train = runs.root / "own.jinja", shutil.copy(runs.data, runs.root / "train.jsonl")
    template.write_text("Q: {{ messages[0].content }} A:")
    runs.train("run", f"data.train={train}", f"data.val={runs.data}", f"data.template={template}", *SAMPLED, *settings)
    template.write_text("another")
    train.unlink()
    before = state_of(runs.root / "run")
    first, last = runs.lines("run", "validation.jsonl")
    assert evaluated(runs, runs.root / "run", "--samples", runs.root / "samples.jsonl") == last
    assert lines_of(runs.root / "samples.jsonl") == runs.lines("run", "samples/val-2.jsonl")
    assert first["val/tokens/generated"] != last["val/tokens/generated"]
    assert state_of(runs.root / "run") == before


def test_a_model_gets_the_replies_of_plain_transformers_and_no_trainer(runs):
    settings = f"model.path={runs.model}", f"data.val={runs.data}", "rollout.max_new_tokens=5", "lora.rank=2"
    line = evaluated(runs, *settings, f"run.dir={runs.root / 'run'}", "--samples", runs.root / "samples.jsonl")
    assert (line["step"], line["val/prompts/mean@1"]) == (0, line["val/reward/mean"])
    model = transformers.AutoModelForCausalLM.from_pretrained(runs.model)
    samples = lines_of(runs.root / "samples.jsonl")
    assert len(samples) == 7
    for sample in samples:
        prompt = sample["spans"][0]["tokens"]
        logits = model(torch.tensor([prompt + sample["tokens"]])).logits[0, len(prompt) - 1 : -1]
        assert logits.argmax(-1).tolist() == sample["tokens"]
    started = [path.name for path in (runs.root / "scratch").iterdir()]
    assert any("generator" in name for name in started) and not any("trainer" in name for name in started)
    assert not (runs.root / "run").exists()


def prune_while_it_is_read():
    export = evaluation.export_as_model

    def export_after_a_newer_save(checkpoint, *arguments, **options):
        if checkpoint.name == "step-1":
            checkpoint.rename(checkpoint.with_name("step-2"))
        return export(checkpoint, *arguments, **options)

    evaluation.export_as_model = export_after_a_newer_save


def test_a_checkpoint_that_the_run_removes_meanwhile_gives_way_to_its_newest(runs, tiny):
    begin(runs.root, tiny(), f"data.val={runs.data}")
    assert evaluated(runs, runs.root / "run", prepare=prune_while_it_is_read)["step"] == 2


def test_a_checkpoint_has_its_runs_config_and_an_agent_may_be_added(runs, tiny):
    begin(runs.root, tiny(), f"data.val={runs.data}")
    shutil.copytree(runs.root / "run/checkpoints/step-1", runs.root / "run/checkpoints/step-5")
    (agent := runs.root / "agent.py").write_text(
        "async def twice(policy, row):\n    await policy.chat('a')\n    await policy.chat('b')\n    return 0.25\n"
    )
    line = evaluated(runs, runs.root / "run/checkpoints/step-1", f"agent.rollout={agent}:twice")
    assert (line["step"], line["val/reward/mean"], line["val/turns/mean"]) == (1, 0.25, 2)


def test_bad_input_is_refused_by_name(runs, tiny):
    base = shutil.copytree(tiny(), runs.root / "base")
    begin(runs.root, base, "lora.rank=2")
    (base / "generation_config.json").write_text("{}")
    run, val = runs.root / "run", f"data.val={runs.data}"
    for arguments, message in [
        ([run], "data.val must be set"),
        (["org/name", val], "for a model or a URL, write model.path=org/name"),
        ([run, val, "--samples", runs.root / "absent/samples.jsonl"], "--samples: cannot write"),
        ([run, val, "--samples", runs.data], "is data.val itself"),
        ([run, val], "have changed since: the model's generation_config.json"),
    ]:
        outcome = runs.main(["eval", *arguments])
        assert (outcome.code, outcome.out) == (2, "") and message in outcome.err, outcome.err


def without_megatron():
    sys.modules["megatron"] = None


def test_it_needs_neither_the_teacher_nor_the_critic_nor_megatron(runs):
    gone = (
        "teacher.path=./no/teacher",
        "critic.path=./no/critic",
        "critic.warmup=1",
        "algorithm.advantage=gae",
    )
    layout = "trainer.backend=megatron", "trainer.ranks=2", "trainer.pp=2"
    settings = f"model.path={runs.model}", f"data.val={runs.data}", "rollout.max_new_tokens=3"
    assert evaluated(runs, *settings, *gone, *layout, prepare=without_megatron)["val/length/mean"] > 0
