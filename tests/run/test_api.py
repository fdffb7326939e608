import subprocess
import sys

import pytest

import shardwise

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
