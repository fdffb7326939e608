"""A worker that is lost is replaced, and the run's result does not change."""

import gc
import os
import signal
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path

import psutil
import pytest
import torch

from shardwise.rl.generator.worker import GeneratorWorker
from shardwise.rl.trainer.worker import TrainerWorker
from tests.support.runs import alive
from tests.sync.support import until

AMID_STEP_3 = (GeneratorWorker, "_take", 2 * 9 + 5)  # it is called as each reply ends, and a step has nine
BASE = ("run.steps=6", "algorithm.kl_coef=0.05", "trainer.ranks=2")


def strike_once(owner, method, call, number):
    """The first worker to reach that call of the method signals itself."""
    original, calls = getattr(owner, method), []

    @wraps(original)
    def wrapper(*arguments, **keywords):
        calls.append(None)
        if len(calls) == call:
            with suppress(FileExistsError):
                Path(os.environ["PIDS"], "struck").touch(exist_ok=False)
                os.kill(os.getpid(), number)
        return original(*arguments, **keywords)

    setattr(owner, method, wrapper)


@pytest.mark.parametrize(
    ("victim", "number", "settings"),
    [
        (AMID_STEP_3, signal.SIGKILL, ""),
        ((GeneratorWorker, "pull", 3), signal.SIGKILL, "sync.mode=direct"),
        (AMID_STEP_3, signal.SIGSTOP, "launch.colocate=true"),
        ((GeneratorWorker, "sleep", 4), signal.SIGKILL, "launch.colocate=true sync.mode=direct"),
        ((GeneratorWorker, "wake_weights", 1), signal.SIGKILL, "launch.colocate=true"),
        ((TrainerWorker, "optim_step", 4), signal.SIGKILL, ""),
        ((TrainerWorker, "optim_step", 1), signal.SIGSTOP, ""),
        ((TrainerWorker, "save", 2), signal.SIGKILL, "launch.colocate=true"),
        ((TrainerWorker, "push", 4), signal.SIGKILL, "sync.mode=direct"),
    ],
    ids=lambda each: each[1] if isinstance(each, tuple) else getattr(each, "name", each),
)
@pytest.mark.one_in(2)
def test_the_run_ends_as_if_nothing_had_happened(runs, undisturbed, victim, number, settings):
    settings = [*BASE, *settings.split(), "checkpoint.every=2", "launch.silence=4"]
    outcome = runs.attempt("run", *settings, prepare=partial(strike_once, *victim, number))
    assert outcome.code == 0, outcome.err
    how = "was killed by SIGKILL" if number == signal.SIGKILL else "has been silent for 4 s: it is stopped, or cut off"
    remedy = "starting another" if victim[0] is GeneratorWorker else "restarting from the last checkpoint (1 of 3)"
    assert f"{how}; {remedy}" in outcome.err
    assert runs.results("run") == undisturbed(*BASE)[0]
    torch.testing.assert_close(runs.tensors("run"), undisturbed(*BASE)[1], rtol=0, atol=0)


@pytest.mark.parametrize("victim", [AMID_STEP_3, (GeneratorWorker, "give_back_weights", 2)], ids=lambda each: each[1])
def test_a_generator_that_reads_the_trainer_s_own_weights_is_replaced(runs, undisturbed, victim):
    outcome = runs.attempt("run", prepare=partial(strike_once, *victim, signal.SIGKILL))
    assert "starting another" in outcome.err
    assert runs.results("run") == undisturbed()[0]


def test_one_of_two_replicas_is_replaced(runs, undisturbed):
    prepare = partial(strike_once, GeneratorWorker, "_take", 8, signal.SIGKILL)
    assert "starting another" in runs.attempt("run", "generator.replicas=2", prepare=prepare).err
    assert runs.results("run") == undisturbed("generator.replicas=2")[0]


@pytest.mark.parametrize(
    ("worker", "number"),
    [("trainer rank 1", signal.SIGKILL), ("trainer rank 1", signal.SIGSTOP), ("generator 0", signal.SIGKILL)],
)
def test_with_no_restart_left_the_worker_is_named(runs, worker, number):
    settings = ["run.steps=99999", "trainer.ranks=2", "launch.restarts=0", "launch.silence=3"]
    with runs.start(runs.arguments("run", *settings)) as driver:
        until(lambda: len(runs.lines("run")) > 1)
        workers = psutil.Process(driver.pid).children()
        os.kill(runs.pid_of(worker), number)
        outcome = driver.result(15)
        assert (outcome.code, alive(workers)) == (1, [])
    assert f"shardwise: {worker} {'was killed' if number == signal.SIGKILL else 'has been silent'}" in outcome.err


def test_a_replacement_leaves_no_descriptor_behind(runs):
    def held():
        """The least of several counts, as the driver opens files all the time."""
        return min(psutil.Process(driver.pid).num_fds() for _ in range(200))

    with runs.start(runs.arguments("run", "run.steps=99999", "checkpoint.every=0"), gc.disable) as driver:
        until(lambda: len(runs.lines("run")) > 1)
        before = held()
        for _ in range(2):
            steps = len(runs.lines("run"))
            os.kill(runs.pid_of("generator 0"), signal.SIGKILL)
            until(lambda steps=steps: len(runs.lines("run")) > steps + 3)
        assert held() <= before + 1


def spoil_every_step(how):
    @wraps(TrainerWorker.optim_step)
    def step(*_, **__):
        os._exit(3) if how == "exit" else signal.pause()

    TrainerWorker.optim_step = step


def test_restarts_are_bounded(runs):
    outcome = runs.attempt("run", "launch.restarts=2", prepare=partial(spoil_every_step, "exit"))
    assert (outcome.code, outcome.err.count("trainer rank 0 exited with code 3")) == (1, 3)


def test_a_worker_that_lives_but_hangs_runs_into_the_deadline(runs):
    outcome = runs.attempt("run", "launch.timeout=5", prepare=partial(spoil_every_step, "hang"))
    assert outcome.code == 1
    assert "trainer rank 0 took over 5 s for optim_step" in outcome.err
