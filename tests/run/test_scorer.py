"""Real reward workers, without a model."""

import multiprocessing
import os
import resource
import signal
import time
from contextlib import closing

import psutil
import pytest

from shardwise import InputError, RunError, ShardwiseError
from shardwise.base.plugins import passed_from_python
from shardwise.base.wire import Channel
from shardwise.config import parsing
from shardwise.rl.data.examples import Example
from shardwise.rl.rewards.messages import Moment
from shardwise.rl.rewards.scorer import Scorer
from shardwise.rl.rewards.worker import RewardWorker
from shardwise.rl.workers import messages
from shardwise.rl.workers.local import ForkedProcess, LocalProcess
from shardwise.rl.workers.remote import Remote, Spec
from shardwise.rl.workers.workers import WorkerLostError, Workers
from tests.rewards.test_forms import outcomes_of
from tests.support import rewards
from tests.support.processes import Process
from tests.support.runs import REWARDS, alive
from tests.sync.support import until

BUILT_IN_WORKER = Spec("worker")


def started_scorer(config, columns=None):
    return Scorer(config.rewards, config.scoring, config.launch.timeout, columns)


def config_for(reward, **scoring):
    settings = {f"scoring.{name}": value for name, value in scoring.items()}
    return parsing.build({"model.path": "m", "data.train": ["p"], "reward": reward, **settings})


def scorer_of(function, **scoring):
    return closing(started_scorer(config_for(f"{REWARDS}:{function}", **scoring)))


def submit(scorer, *completions, **row):
    return scorer.submit(Example("row 1", "q", "a", row), list(completions), [()] * len(completions), Moment())


def totals(futures):
    return [score.total for future in futures for score in future.result(30)]


@pytest.mark.parametrize(("function", "total"), [("uses_processes", 5), ("spawns", 9)])
def test_a_reward_can_start_and_end_processes(function, total):
    with scorer_of(function, timeout=20) as scorer:
        assert totals(submit(scorer, "a")) == [total]


def drive_until_killed(file, completion, passed):
    multiprocessing.current_process().daemon = False
    passed_from_python["<f>"] = rewards.starts_processes_and_sticks
    scorer = started_scorer(config_for("<f>" if passed else f"{REWARDS}:starts_processes_and_sticks"))
    submit(scorer, completion, file=file)
    time.sleep(600)


@pytest.mark.parametrize(
    ("completion", "passed"), [("asleep", False), ("holding the interpreter", False), ("holding the interpreter", True)]
)
def test_nothing_outlives_a_killed_driver(tmp_path, completion, passed):
    with Process() as driver:
        driver.start(drive_until_killed, str(tmp_path / "pids"), completion, passed)
        until((tmp_path / "pids").exists, 60)
        started = [psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split()]
        in_session = [each for each in psutil.process_iter() if session_of(each) == started[0].pid]
    try:
        until(lambda: not alive(started + in_session), 10)
    finally:
        for process in alive(started):
            process.kill()


def session_of(process):
    try:
        return os.getsid(process.pid)
    except ProcessLookupError:
        return None


def test_nothing_outlives_a_call_that_took_too_long(tmp_path):
    with scorer_of("starts_processes_and_sticks", timeout=1) as scorer:
        with pytest.raises(RunError, match="it took over 1 s"):
            totals(submit(scorer, "asleep", file=str(tmp_path / "pids")))
        pids = set(map(int, (tmp_path / "pids").read_text().split()))
        until(lambda: not alive(each for each in psutil.process_iter() if each.pid in pids), 5)


def test_async_calls_start_while_others_are_under_way(tmp_path):
    with scorer_of("waits_for_a_later_call", timeout=10) as scorer:
        first = submit(scorer, "a", "b", "c", folder=str(tmp_path))
        until((tmp_path / "c").exists, 10)
        assert totals([*first, *submit(scorer, "last", folder=str(tmp_path))]) == [1] * 4


def test_an_async_call_that_cannot_be_cancelled_is_ended():
    with scorer_of("cannot_be_cancelled", timeout=0.1) as scorer:
        with pytest.raises(RunError, match=r"it took over 0\.1 s"):
            totals(submit(scorer, "stuck"))
        assert totals(submit(scorer, "sound")) == [1]


def test_a_large_row_is_sent_once_and_a_call_stays_small(monkeypatch):
    sizes, write, page = [], Channel.write, "x" * (1 << 20)
    monkeypatch.setattr(Channel, "write", lambda self, data: (sizes.append(len(data)), write(self, data)))
    monkeypatch.setattr("shardwise.rl.rewards.scorer._ROW_BYTES_AT_ONCE", 2 << 20)
    with scorer_of("size_of_page") as scorer:
        futures = [future for _ in range(9) for future in submit(scorer, *"abcdefgh", page=page)]
        assert totals(futures) == [len(page)] * 72
    assert (sum(sizes) // len(page), max(sizes) // len(page)) == (9, 2)


def test_a_column_that_no_row_has_is_refused_at_the_start():
    with pytest.raises(InputError, match="missing a required argument: 'bonus'"):
        started_scorer(config_for(f"{REWARDS}:progress"), ["prompt"])


def raises(*_, **__):
    raise ZeroDivisionError("on purpose")


def test_a_feeders_error_reaches_every_job(monkeypatch):
    monkeypatch.setattr(Scorer, "_follow", raises)
    with closing(started_scorer(config_for("contains"))) as scorer:
        for future in submit(scorer, "a", "b"):
            with pytest.raises(RunError, match=r"(?s)'feeder' failed.*on purpose"):
                future.result(30)
        with pytest.raises(RunError, match="on purpose"):
            submit(scorer, "later")


def test_a_call_over_the_limit_says_so(monkeypatch):
    monkeypatch.setattr("shardwise.rl.workers.local.MAX_CALL_BYTES", 10_000)
    with scorer_of("size_of_page") as scorer, pytest.raises(ShardwiseError, match="is over the limit of 10000"):
        totals(submit(scorer, "a", page="x" * 10_000))


def test_an_error_in_reading_answers_reaches_the_waiter(monkeypatch):
    monkeypatch.setattr(Remote, "_receive", raises)
    with pytest.raises(RunError, match=r"(?s)'answers' failed.*on purpose"):
        started_scorer(config_for("contains"))


def test_an_error_in_a_reward_task_reaches_the_waiter(monkeypatch):
    async def fails(*_):
        raises()

    monkeypatch.setattr(RewardWorker, "_await", fails)
    config = config_for(f"{REWARDS}:cannot_be_cancelled")
    with pytest.raises(ZeroDivisionError):
        outcomes_of(RewardWorker(config.rewards, config.scoring, None), ["a"])


def lose_a_worker_whose_thread_raises(thread, log):
    multiprocessing.current_process().daemon = False
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    if thread == "listen":
        receive = Channel.receive
        Channel.receive = lambda self, kind: raises() if kind is messages.ToWorker else receive(self, kind)
    else:
        send, kind = Channel.send, {"beat": messages.Beat, "signals": messages.Signalled}[thread]
        Channel.send = lambda self, message: raises() if isinstance(message, kind) else send(self, message)
    with closing(Workers(ForkedProcess, 30, 30)) as workers, pytest.raises(WorkerLostError, match="SIGKILL"):
        started = workers.start(BUILT_IN_WORKER, RewardWorker, "contains", config_for("contains").scoring, None)
        os.kill(started.process.pid, signal.SIGUSR1 if thread == "signals" else 0)
        until(started.process.ending, 30)
        workers.collect([started.call(RewardWorker.form)])


@pytest.mark.parametrize("thread", ["listen", "beat", "signals"])
def test_a_worker_whose_thread_raises_says_why_and_ends(tmp_path, thread):
    with Process() as driver:
        driver.call(lose_a_worker_whose_thread_raises, thread, tmp_path / "log")
    assert f"the background work '{thread}' failed" in (tmp_path / "log").read_text()


def start_with_no_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
    with pytest.raises(RunError, match="cannot start worker: Too many open files"):
        LocalProcess(BUILT_IN_WORKER)


def test_a_worker_that_finds_no_descriptor_is_named():
    with Process() as driver:
        driver.call(start_with_no_descriptors)
