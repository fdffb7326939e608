"""`shardwise train` and `shardwise check` on a tiny model, each in a fresh interpreter, as a user starts them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import pytest
import torch

from shardwise.weights import device
from tests.support.runs import Runs

ON_GPU = torch.accelerator.is_available()
_CORES_A_RUN = 3
_SECONDS_A_RUN = 240

# A reward that exists only in the driver is scored in forks of it, which cannot use a GPU that it has asked for.
FROM_PYTHON = """
import sys, torch, shardwise
from tests.support.rewards import vowels
torch.accelerator.is_available()
shardwise.train(dict(each.split("=") for each in sys.argv[2:]), reward=vowels)
"""
OFFLOADED = "trainer.offload.optimizer=host trainer.offload.params=host trainer.offload.activations=host"
COMMANDS = {
    "check": ("check", ""),
    "default": ("train", "run.steps=12 rollout.n=8"),
    "parked": ("train", "sync.mode=direct launch.colocate=true launch.park=true algorithm.kl_coef=0.05"),
    "critic-and-teacher": ("train", "algorithm.advantage=gae teacher.path={model} launch.park=true"),
    "two-ranks": ("train", f"trainer.ranks=2 launch.oversubscribe=true checkpoint.background=true {OFFLOADED}"),
    "deterministic": ("train", "run.deterministic=true launch.colocate=true launch.park=true sync.slots=host"),
    "repeated": ("python", "run.deterministic=true"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny):
    return Runs(tmp_path_factory.mktemp("runs"), tiny("qwen2"))


@pytest.fixture(scope="module")
def finished(runs):
    """Gives a command's outcome. Starting up is most of their time, so they run side by side where there are cores."""

    def run(name):
        command, settings = COMMANDS[name]
        program = ["-c", FROM_PYTHON] if command == "python" else ["-m", "shardwise"]
        chosen = settings.format(model=runs.model).split()
        arguments = [sys.executable, *program, command, *runs.arguments(name, *chosen)[1:]]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        return subprocess.run(arguments, capture_output=True, text=True, timeout=_SECONDS_A_RUN, env=environment)

    def outcome(name):
        result = started[name].result()
        assert result.returncode == 0, result.stdout + result.stderr
        said = result.stderr.replace("warning: most replies are cut off", "")  # a random model never ends one
        assert "warning:" not in said, said  # a shortcut that failed its trial, or a fallback
        assert "plain path" not in result.stderr, result.stderr
        return result

    with ThreadPoolExecutor(max(2, len(os.sched_getaffinity(0)) // _CORES_A_RUN)) as pool:
        started = {name: pool.submit(run, name) for name in COMMANDS}
        yield outcome
        pool.shutdown(cancel_futures=True)


def test_the_default_run_says_where_it_is_and_learns(runs, finished):
    said = finished("default").stderr
    assert (device.name_of(device.current()) in said, "staged on the device" in said) == (True, ON_GPU)
    lines = runs.lines("default")
    assert fmean(line["reward/mean"] for line in lines[-3:]) > 2 * lines[0]["reward/mean"]
    assert "time/refit/sleep" not in lines[-1]


@pytest.mark.parametrize("name", ["default", "parked", "critic-and-teacher", "two-ranks"])
def test_the_generator_holds_the_trainers_weights(runs, finished, name):
    finished(name)
    assert max(line["logprob_gap"] for line in runs.lines(name)) < (0.05 if ON_GPU else 1e-4)


def test_a_deterministic_run_repeats_bit_for_bit_however_it_is_arranged(runs, finished):
    finished("deterministic")
    finished("repeated")
    assert runs.results("deterministic") == runs.results("repeated")


def test_every_check_passes(finished):
    verdicts = finished("check").stdout.splitlines()
    assert len(verdicts) > 5
    assert all(line.startswith("pass") for line in verdicts), verdicts
