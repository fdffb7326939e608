"""Whole commands on bad input, and on rewards as the manual and TRL have them."""

import errno
import json
import os
import re
from pathlib import Path

import pytest
from PIL import Image

from shardwise import InputError, RunError
from shardwise.base import plugins
from shardwise.config import parsing
from shardwise.rl.model.vision import Vision
from shardwise.rl.rewards.messages import Score
from shardwise.run import api
from shardwise.run.groups import Group
from shardwise.run.inputs import read_inputs
from shardwise.run.sampler import Sampler, _held_back_part
from tests.support import models
from tests.support.runs import REWARDS

DOCS = Path(__file__).parents[2] / "docs"
MANUAL = (DOCS / "training.md").read_text()


def config_of(runs, *settings):
    return parsing.parse(runs.arguments("run", *settings)[1:])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.system=\udcff", "data.system must be text"),
        ("scoring.kwargs.seed=" + "9" * 30, "scoring.kwargs must be a mapping"),
        ("run.dir=a\0b", "run.dir: a path cannot have a null character"),
        ("run.dir={root}/prompts.jsonl/run", "prompts.jsonl is not a folder"),
        ("data.val={root}/pipe", "is a pipe or a device"),
    ],
    ids=range(5),
)
def test_a_dry_run_refuses_a_bad_setting(runs, setting, message):
    os.mkfifo(runs.root / "pipe")
    with pytest.raises(InputError, match=message):
        api.start(config_of(runs, "run.dry=true", setting.format(root=runs.root)))


def test_images_on_a_model_that_cannot_take_them_are_refused_without_its_weights(runs, tiny):
    Image.new("RGB", (56, 56)).save(runs.root / "a.png")
    runs.data.write_text('{"prompt": "a"}\n{"prompt": "b", "images": ["a.png"]}')
    (runs.root / "model").mkdir()
    for path in tiny("qwen2_5_vl").iterdir():
        if path.suffix != ".safetensors":
            (runs.root / "model" / path.name).write_bytes(path.read_bytes())
    settings = ["run.dry=true", f"model.path={runs.root / 'model'}"]
    assert len(read_inputs(config_of(runs, *settings)).train) == 2
    with pytest.raises(InputError, match=r"line 2: images need packed sequences.*model\.packing is off"):
        read_inputs(config_of(runs, *settings, "model.packing=false"))
    config = json.loads((runs.root / "model" / "config.json").read_text())
    config["text_config"] |= {"attention_chunk_size": 6}
    (runs.root / "model" / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"line 2: images need packed sequences.*chunked"):
        read_inputs(config_of(runs, *settings))


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_a_processor_opens_a_prompt_with_one_bos(runs, tiny, opening):
    Image.new("RGB", (56, 56)).save(picture := runs.root / "a.png")
    template = opening + models.VISION_TEMPLATE.removeprefix("{{ bos_token }}")
    (runs.root / "t.jinja").write_text(template)
    parts = [{"type": "text", "text": "what?"}, {"type": "image", "path": str(picture)}]
    prompts = [[{"role": "user", "content": parts[:count]}] for count in (1, 2)]
    runs.data.write_text("\n".join(json.dumps({"prompt": each}) for each in prompts))
    inputs = read_inputs(config_of(runs, f"model.path={tiny('qwen2_5_vl')}", f"data.template={runs.root / 't.jinja'}"))
    processor = Vision(tiny("qwen2_5_vl"), {}).processor
    expected = [processor.apply_chat_template(each, chat_template=template, tokenize=True)[0] for each in prompts]
    assert [each.tokens for each in inputs.prompts(inputs.train, inputs.sampling)] == expected


@pytest.mark.parametrize("key", ["algorithm.advantage", "algorithm.loss"])
def test_a_function_with_other_parameters_is_refused_as_it_is_loaded(key):
    with pytest.raises(InputError, match=f"{key}: .*_square cannot be called with two arguments"):
        plugins.load(key, f"{REWARDS}:_square")


def test_an_error_of_the_system_becomes_ours_and_names_the_file(runs, monkeypatch):
    def no_descriptor(_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE), "some.file")

    monkeypatch.setattr("shardwise.run.inputs.read_inputs", no_descriptor)
    with pytest.raises(RunError, match=r"some\.file: Too many open files; raise the limit"):
        api.start(config_of(runs))


def write_to_a_full_disk():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


def test_a_full_standard_output_is_named(runs):
    outcome = runs.attempt("run", "run.dry=true", prepare=write_to_a_full_disk)
    assert (outcome.code, outcome.err) == (1, "shardwise: cannot write to standard output: No space left on device\n")


def break_the_sampler():
    Sampler._single_turn = lambda *_: Sampler.absent


def test_an_error_on_the_samplers_thread_ends_the_run(runs):
    with pytest.raises(AttributeError, match="absent"):
        runs.attempt("run", "rollout.ahead=1", prepare=break_the_sampler)


def test_a_list_of_rewards_for_trl_trains(runs):
    runs.data.write_text('{"prompt": "a", "bonus": 1}\n{"prompt": "b"}\n{"prompt": "c"}')
    runs.train("run", f"reward={REWARDS}:both", f"data.val={runs.data}", "run.steps=2")
    for step, line in enumerate(runs.lines("run")):
        assert (line["reward/logged/step"], line["reward/parts/progress"]) == (step, 1)
        assert line["reward/mean"] == pytest.approx(line["reward/parts/vowels"] + 1 / 3)
    assert [line["val/reward/logged/step"] for line in runs.lines("run", "validation.jsonl")] == [0, 2]


def test_the_manuals_reward_passes_the_right_answers_to_the_manuals_rows():
    namespace = {}
    exec(re.search(r"```python\n(def brevity.*?)```", (DOCS / "rewards.md").read_text(), re.S)[1], namespace)
    for line in re.search(r"```json\n(.*?)```", MANUAL, re.S)[1].splitlines():
        row = json.loads(line)
        completions = [f"{row['answer']}", f"after long thought, {row['answer']}" + " ." * 500, "", "no"]
        scores = [sum(namespace["brevity"](each, row).values()) for each in completions]
        assert scores[0] > scores[1] >= 1 > max(scores[2:])


def test_a_part_that_others_hold_below_the_mark_is_named():
    def held_back(*scores):
        return _held_back_part([Group(None, "", [], scores)], 1)

    assert held_back(Score(0.9, {"right": 1, "short": -0.1}), Score(-0.1, {"right": 0, "short": -0.1})) == "right"
    assert held_back(Score(0.9, {"right": 1, "short": -0.1}), Score(1, {"right": 1, "short": 0})) is None
    assert held_back(Score(-0.1, {"right": 0, "short": -0.1})) is None
