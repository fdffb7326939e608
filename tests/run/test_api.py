import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml

import shardwise
from shardwise.base import plugins
from shardwise.rl.data import passed
from shardwise.run import api
from tests.support.processes import Process
from tests.support.runs import PROMPTS, fork_workers

SCRIPT = """
import asyncio, pathlib, shardwise

config = dict(argument.split("=") for argument in {arguments})
config["run.dir"] = pathlib.Path(config["run.dir"])
weight = 0.35  # a closure over the script's own state, with no main guard


async def as_in_a_notebook():
    print(shardwise.train(config, reward=lambda text, row: 0.1 + weight * sum(c in "aeiou" for c in text))["steps"])


asyncio.run(as_in_a_notebook())
"""


def test_a_script_passes_its_reward_as_a_function(runs, undisturbed):
    script = SCRIPT.format(arguments=runs.arguments("run")[1:])
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.stdout == "3\n", result.stderr
    for line, expected in zip(runs.results("run"), undisturbed()[0], strict=True):
        assert line == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert "was passed from Python; pass it again" in runs.main(["train", runs.root / "run" / "config.yaml"]).err


@pytest.mark.parametrize(
    ("config", "reward", "message"),
    [
        ({"optim": {"lrr": 1}}, None, "did you mean optim.lr?"),
        ({"optim.lr": object()}, None, "a config holds numbers, text, lists and mappings"),
        (3, None, "a config is a mapping or a YAML file"),
        ({}, "contains", "reward= takes a function"),
    ],
)
def test_bad_input_raises(config, reward, message):
    with pytest.raises(shardwise.InputError) as refusal:
        shardwise.train(config, reward=reward)
    assert message in str(refusal.value)


def settings_of(runs, *more):
    """Those of `undisturbed`, but for its data."""
    arguments = dict(each.split("=") for each in runs.arguments("run", *more)[1:])
    return {key: value for key, value in arguments.items() if key != "data.train"}


def with_forked_workers(function, runs):
    os.environ["PIDS"] = str(runs.root)
    fork_workers()
    return function(runs)


def in_a_script(function, runs):
    with Process() as process:
        return process.call(with_forked_workers, function, runs)


def stop_and_go_on(runs):
    import datasets

    rows = [{"prompt": prompt, "answer": "7"} for prompt in PROMPTS]
    dataset, seen = datasets.Dataset.from_list([rows[0], *rows]).select(range(1, len(rows) + 1)), []

    def train(data, callback):
        return shardwise.train(settings_of(runs), data=data, val=rows[:2], callback=callback)

    first = train(dataset, lambda metrics: seen.append(metrics) or np.float32(metrics["step"]) == 1)
    with pytest.raises(ZeroDivisionError):
        train(dataset, lambda metrics: 1 / 0)
    saved = runs.steps_saved("run")
    with pytest.raises(shardwise.InputError, match="have changed since it began"):
        train(rows[1:], None)
    return seen, first, saved, train(rows, lambda metrics: 1)


def test_rows_from_python_and_a_callback_that_ends_the_run(runs, undisturbed):
    seen, first, saved, last = in_a_script(stop_and_go_on, runs)
    assert (first["stopped"], first["steps"], first["metrics"]) == (True, 1, seen)
    assert [line["step"] for line in first["validation"]] == [0, 1]
    assert saved == [1, 2]
    assert (last["stopped"], last["metrics"]) == (False, runs.lines("run"))
    assert last["reward"] == "{:.3f} -> {:.3f}".format(*(last["metrics"][at]["reward/mean"] for at in (0, -1)))
    for line, expected in zip(runs.results("run"), undisturbed()[0], strict=True):
        assert {key: line[key] for key in expected} == expected


def with_a_loss_and_adapters(runs):
    import peft

    scale = 3.0

    def loss(tokens, settings):
        return -scale * tokens.advantages * (tokens.logprobs - tokens.old_logprobs).exp()

    lora = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["v_proj"], use_rslora=True, task_type="CAUSAL_LM")
    norms = []
    for name, given in (("ppo", None), ("run", loss)):
        settings = settings_of(runs, "run.steps=1") | {"data.train": runs.data, "run.dir": runs.root / name}
        norms.append(shardwise.train(settings, loss=given, lora=lora)["metrics"][0]["grad_norm"])
    return norms


def test_a_loss_and_a_lora_config_from_python(runs):
    of_ppo, of_own = in_a_script(with_a_loss_and_adapters, runs)
    assert of_own == pytest.approx(3 * of_ppo, rel=1e-5)
    assert of_ppo > 0
    lora = yaml.safe_load((runs.root / "run" / "config.yaml").read_text())["lora"]
    assert lora == {"rank": 4, "alpha": 16, "targets": ["v_proj"]}


def test_objects_under_a_mappings_keys(runs):
    def vowels(text, row):
        return 0.0

    rows = [{"prompt": "a", "answer": np.int64(1)}]
    source = {"data": {"train": rows}, "reward": [vowels, "contains"]}
    with api.configured({"model.path": runs.model, "sources": {"sums": source}}, lora="all-linear") as config:
        assert (config.lora.rank, config.lora.targets) == (8, ["all-linear"])
        assert "<sums data>" in str(config.sources) and "['<vowels>', 'contains']" in str(config.sources)
        assert passed.read_passed("<sums data>").rows == [("<sums data>, row 1", {"prompt": "a", "answer": 1})]
    assert not plugins.passed_from_python


def test_bad_objects_are_refused_before_a_model_loads(runs):
    import datasets
    import peft

    table = torch.ones(2)
    rows = [{"prompt": "a", "answer": "1"}]
    cases = [
        ({"data": datasets.DatasetDict(train=datasets.Dataset.from_list(rows))}, "data= takes a datasets.Dataset"),
        ({"data": [*rows, {"prompt": object()}]}, "<data>, row 2: a row holds text"),
        ({"data": [*rows, 3]}, "<data>, row 2: a row must be an object"),
        ({"loss": lambda tokens, settings: table}, "uses table, which is or holds a value of type Tensor"),
        ({"loss": lambda tokens: 0}, "cannot be called with two arguments"),
        ({"callback": lambda: None}, "callback= cannot be called with a step's metrics"),
        ({"lora": peft.LoraConfig(use_dora=True)}, "use_dora=True is refused"),
        ({"lora": peft.LoraConfig(target_modules=".*_proj")}, "is a regular expression"),
        ({"lora": 8}, "lora= takes a peft LoraConfig"),
    ]
    for arguments, message in cases:
        with pytest.raises(shardwise.InputError, match=re.escape(message)):
            shardwise.train(settings_of(runs), **{"data": rows, **arguments})
    assert not (runs.root / "run").exists()
