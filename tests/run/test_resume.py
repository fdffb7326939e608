"""An interrupted run equals an uninterrupted one."""

import itertools
import os
import shutil
import signal
from functools import partial, wraps

import psutil
import pytest
import torch

from shardwise.rl.generator.worker import GeneratorWorker
from shardwise.rl.rewards.worker import RewardWorker
from shardwise.rl.trainer.worker import TrainerWorker
from shardwise.weights.checkpoint.commit import DiskCommit
from tests.support.runs import Runs, alive
from tests.sync.support import until

LONG = ("run.steps=6", "algorithm.kl_coef=0.05")
TIERS = {
    tier: [f"trainer.offload.{what}={tier}" for what in ("optimizer", "params", "reference")]
    + ["trainer.offload.budget=64KiB"]
    for tier in ("none", "host", "disk")
}


def signal_everyone_in(owner, method, call, number):
    """At that call of the method, in whichever worker, signal the driver and all its workers."""
    original, calls = getattr(owner, method), itertools.count(1)

    @wraps(original)
    def signalling(*arguments):
        if next(calls) == call:
            driver = psutil.Process(os.getppid())
            for process in sorted([driver, *driver.children()], key=lambda each: each.pid == os.getpid()):
                process.send_signal(number)
        return original(*arguments)

    setattr(owner, method, signalling)


def assert_same(runs, name, expected):
    assert runs.results(name) == expected[0]
    torch.testing.assert_close(runs.tensors(name), expected[1], rtol=0, atol=0)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.one_in(3)
def test_a_killed_run_goes_on_bit_for_bit(runs, undisturbed, ranks, tier):
    settings = [
        *LONG,
        f"trainer.ranks={ranks}",
        *TIERS[tier],
        "checkpoint.every=2",
        f"checkpoint.background={ranks == 2}",
    ]
    victim = {1: (TrainerWorker, "optim_step", 4), 2: (DiskCommit, "finish", 2), 3: (GeneratorWorker, "add", 6)}[ranks]
    with pytest.raises(EOFError):
        runs.attempt("run", *settings, prepare=partial(signal_everyone_in, *victim, signal.SIGKILL))
    assert runs.steps_saved("run") == ([2, 4] if ranks == 3 else [2])
    assert "resuming from" in runs.train("run", *settings).err
    assert_same(runs, "run", undisturbed(*LONG, f"trainer.ranks={ranks}"))
    assert not list((runs.root / "run" / "checkpoints").glob(".*"))


@pytest.mark.parametrize("stops", [(3,), (2, 4)])
def test_the_kl_is_the_same_however_the_steps_are_divided(runs, undisturbed, stops):
    for steps in (*stops, 6):
        runs.train("run", *LONG, f"run.steps={steps}", "trainer.ranks=1")
    assert_same(runs, "run", undisturbed(*LONG, "trainer.ranks=1"))


def test_a_resume_on_another_layout_agrees_within_rounding(runs, undisturbed):
    runs.train("run", *LONG, "run.steps=2", "trainer.ranks=3", *TIERS["disk"])
    runs.train("run", *LONG, "run.steps=4", "trainer.ranks=2", "trainer.offload.optimizer=host", "sync.mode=direct")
    assert "trainer.ranks from 2 to 1" in runs.train("run", *LONG).err
    for line, expected in zip(runs.results("run"), undisturbed(*LONG, "trainer.ranks=1")[0], strict=True):
        assert line == pytest.approx(expected, rel=2e-3, abs=1e-5)


@pytest.mark.parametrize(
    ("victim", "number", "saved"),
    [
        ((TrainerWorker, "load", 1), signal.SIGTERM, []),
        ((GeneratorWorker, "add", 3), signal.SIGTERM, [2]),
        ((RewardWorker, "_call", 20), signal.SIGUSR1, [2]),
        ((TrainerWorker, "optim_step", 3), signal.SIGUSR1, [3]),
        ((TrainerWorker, "push", 3), signal.SIGTERM, [2]),
    ],
    ids=lambda each: each[1] if isinstance(each, tuple) else "",
)
@pytest.mark.one_in(2)
def test_preemption_saves_the_last_finished_step(runs, undisturbed, victim, number, saved):
    settings = [*LONG, "trainer.ranks=2"]
    outcome = runs.attempt("run", *settings, prepare=partial(signal_everyone_in, *victim, number))
    assert (outcome.code, runs.steps_saved("run")) == (75, saved), outcome.err
    assert f"pre-empted by {number.name}" in outcome.err
    runs.train("run", *settings)
    assert_same(runs, "run", undisturbed(*settings))


def test_a_validation_that_was_abandoned_is_made_up_for(runs):
    settings = [f"data.val={runs.data}", "val.every=2"]
    prepare = partial(signal_everyone_in, GeneratorWorker, "add", 4, signal.SIGTERM)
    assert runs.attempt("run", *settings, prepare=prepare).code == 75
    runs.train("run", *settings)
    assert [line["step"] for line in runs.lines("run")] == [1, 2, 3]
    assert [line["step"] for line in runs.lines("run", "validation.jsonl")] == [0, 2, 3]


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(runs, undisturbed):
    runs.train("run", "checkpoint.every=1", "trainer.ranks=2")
    file = next((runs.root / "run" / "checkpoints" / "step-3").glob("rank-00001*"))
    file.write_bytes(file.read_bytes()[:-9] + b"123456789")
    assert f"{file} is damaged" in runs.train("run", "trainer.ranks=2").err
    assert_same(runs, "run", undisturbed("trainer.ranks=2"))
    assert (runs.root / "run" / "checkpoints" / "damaged-step-3").is_dir()

    for path in (runs.root / "run" / "checkpoints").glob("step-*/manifest.json"):
        path.unlink()
    outcome = runs.attempt("run")
    assert (outcome.code, len(runs.lines("run"))) == (1, 3)
    assert "no checkpoint is whole" in outcome.err


@pytest.mark.parametrize("file", ["prompts.jsonl", "val.jsonl", "model/model.safetensors", "model/chat_template.jinja"])
def test_a_changed_model_or_data_file_is_refused(tmp_path, tiny, file):
    runs = Runs(tmp_path, shutil.copytree(tiny(), tmp_path / "model"))
    validation = f"data.val={shutil.copy(runs.data, tmp_path / 'val.jsonl')}"
    runs.train("run", validation)
    before, content = (tmp_path / "run" / "config.yaml").read_text(), (tmp_path / file).read_bytes()
    (tmp_path / file).write_bytes(content[:-1] + b"\x01" if "model." in file else content + b" ")
    outcome = runs.attempt("run", "run.steps=5", validation)
    assert outcome.code == 2
    assert {"prompts.jsonl": "data.train", "val.jsonl": "data.val"}.get(
        file, file.removeprefix("model/")
    ) in outcome.err
    assert (tmp_path / "run" / "config.yaml").read_text() == before


def test_a_folder_with_no_checkpoint_starts_afresh(runs):
    runs.train("run", f"data.val={runs.data}")
    shutil.rmtree(runs.root / "run" / "checkpoints")
    (runs.root / "run" / "model" / "stale.jinja").touch()
    assert "3 lines of metrics.jsonl came after step 0" in runs.train("run", "run.steps=1").err
    assert (len(runs.lines("run")), runs.lines("run", "validation.jsonl")) == (1, [])
    assert not (runs.root / "run" / "model" / "stale.jinja").exists()


def test_two_runs_cannot_share_a_folder_but_a_dead_one_leaves_it_free(runs):
    with runs.start(runs.arguments("run", "run.steps=9999", "checkpoint.every=1")) as first:
        until(lambda: runs.lines("run"))
        workers = psutil.Process(first.pid).children()
        second = runs.attempt("run")
        assert second.code == 2
        assert f"in use by process {first.pid}" in second.err
    until(lambda: not alive(workers), 10)
    runs.train("run", "run.steps=1")
