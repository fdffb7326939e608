"""Faults while the generator runs ahead. Which version samples a step depends on timing, but its prompts do not."""

import os
import signal
from functools import partial

import psutil
import pytest

from shardwise.rl.generator.worker import GeneratorWorker
from shardwise.rl.rewards.worker import RewardWorker
from shardwise.rl.trainer.worker import TrainerWorker
from tests.run.test_recovery import strike_once
from tests.run.test_resume import signal_everyone_in
from tests.support.runs import Runs, alive
from tests.sync.support import until

AHEAD, STEPS = 2, range(1, 7)
BASE = ("run.steps=6", "trainer.ranks=2", f"rollout.ahead={AHEAD}", "checkpoint.every=2", "launch.silence=4")


def prompts_of(runs, name):
    return [[each["prompt"] for each in runs.lines(name, f"samples/step-{step}.jsonl")] for step in STEPS]


@pytest.fixture(scope="module")
def prompts(tmp_path_factory, tiny):
    """Of each step of a synchronous run that nothing disturbs."""
    runs = Runs(tmp_path_factory.mktemp("synchronous"), tiny())
    runs.train("run", "run.steps=6")
    return prompts_of(runs, "run")


def assert_each_step_was_trained_once(runs, prompts):
    lines = runs.lines("run")
    assert [line["step"] for line in lines] == list(STEPS)
    assert prompts_of(runs, "run") == prompts
    assert runs.steps_saved("run")[-1] == STEPS[-1]
    for line in lines:
        assert 0 <= line["staleness"] <= AHEAD
        assert (line["logprob_gap"] > 1e-4) == bool(line["staleness"])  # so the versions are what they say


@pytest.mark.parametrize(
    ("victim", "number"),
    [
        ((GeneratorWorker, "_take", 3 * 9 + 5), signal.SIGKILL),
        ((GeneratorWorker, "pull", 2), signal.SIGSTOP),
        ((TrainerWorker, "push", 4), signal.SIGKILL),
        ((TrainerWorker, "optim_step", 3), signal.SIGSTOP),
    ],
    ids=lambda each: each[1] if isinstance(each, tuple) else each.name,
)
@pytest.mark.one_in(2)
def test_a_lost_worker_is_replaced(runs, prompts, victim, number):
    outcome = runs.attempt("run", *BASE, prepare=partial(strike_once, *victim, number))
    assert outcome.code == 0, outcome.err
    how = "was killed by SIGKILL" if number == signal.SIGKILL else "has been silent for 4 s: it is stopped, or cut off"
    remedy = "starting another" if victim[0] is GeneratorWorker else "restarting from the last checkpoint (1 of 3)"
    assert f"{how}; {remedy}" in outcome.err
    assert_each_step_was_trained_once(runs, prompts)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
def test_a_lost_reward_worker_is_replaced(runs, prompts, number):
    prepare = partial(strike_once, RewardWorker, "_call", 20, number)
    outcome = runs.attempt("run", *BASE, "scoring.timeout=2", "scoring.retries=1", prepare=prepare)
    assert outcome.code == 0, outcome.err
    assert (runs.root / "scratch" / "struck").exists()
    assert_each_step_was_trained_once(runs, prompts)


@pytest.mark.parametrize(
    ("victim", "number"),
    [((GeneratorWorker, "_take", 4 * 9 + 5), signal.SIGTERM), ((TrainerWorker, "optim_step", 3), signal.SIGUSR1)],
    ids=lambda each: each[1] if isinstance(each, tuple) else each.name,
)
def test_preemption_saves_the_last_finished_step_and_loses_no_prompt(runs, prompts, victim, number):
    settings = [*BASE, "checkpoint.every=0"]
    outcome = runs.attempt("run", *settings, prepare=partial(signal_everyone_in, *victim, number))
    assert outcome.code == 75, outcome.err
    assert f"pre-empted by {number.name}" in outcome.err
    assert runs.steps_saved("run") == [runs.lines("run")[-1]["step"]]
    runs.train("run", *settings)
    assert_each_step_was_trained_once(runs, prompts)


def test_with_no_restart_left_the_generator_is_named_and_nothing_is_left(runs):
    with runs.start(runs.arguments("run", *BASE, "run.steps=99999", "launch.restarts=0")) as driver:
        until(lambda: len(runs.lines("run")) > 1)
        workers = psutil.Process(driver.pid).children()
        os.kill(runs.pid_of("generator 0"), signal.SIGKILL)
        outcome = driver.result(15)
        assert (outcome.code, alive(workers)) == (1, [])
    assert "shardwise: generator 0 was killed" in outcome.err
