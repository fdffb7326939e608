"""Episodes that fail, stick or kill their worker, and many at once."""

import asyncio
import ctypes
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

import psutil
import pytest

from shardwise import RunError
from shardwise.rl.agents import runner, station
from shardwise.rl.agents.pool import EpisodeFailedError, EpisodePool
from shardwise.rl.agents.venues import InThisProcess
from tests.support.episodes import ROW, call
from tests.support.runs import alive
from tests.sync.support import until

FAULTS = {
    "sleep": lambda: time.sleep(600),
    "hold the lock": lambda: ctypes.PyDLL(None).sleep(600),
    "exit": lambda: os._exit(3),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(station, "_LETTING_GO_SECONDS", 0.3)


def row(name, **columns):
    return ROW._replace(where=name, row=columns)


class Held:
    """An `ask` that answers only once it is released."""

    def __init__(self, ask):
        self._ask, self.waiting, self._released, self._lock = ask, [], False, threading.Lock()

    def __call__(self, requests, home):
        with self._lock:
            if self._released:
                return self._ask(requests, home)
            self.waiting.append((Future(), self._ask(requests, home)[0].result()))
            return [self.waiting[-1][0]]

    def release(self):
        with self._lock:
            self._released = True
        for future, response in self.waiting:
            if not future.cancelled():
                future.set_result(response)


@pytest.mark.parametrize(
    ("fault", "where", "cause"),
    [
        ("sleep", "loop", r"took over 1 s \(agent.timeout\), and held up episode worker 0"),
        ("hold the lock", "thread", r"took over 1 s \(agent.timeout\), and held up"),
        ("exit", "thread", "exited with code 3"),
        ("kill", "loop", "was killed by SIGKILL"),
    ],
)
def test_only_the_episode_that_costs_a_worker_fails(stage, fault, where, cause):
    async def rollout(policy, row):
        if not row["guilty"]:
            await asyncio.to_thread(time.sleep, 0.4)  # so they are in their own code too when it happens
        elif await asyncio.sleep(0.1, where == "loop"):
            FAULTS[fault]()
        else:
            await asyncio.to_thread(FAULTS[fault])
        await policy.chat("q")
        return 1

    on = stage(rollout=rollout, timeout=1)
    futures = [on.submit(on.scripted("x"), example=row(f"row {at}", guilty=at == 1)) for at in range(3)]
    with pytest.raises(EpisodeFailedError, match=f"an episode failed on row 1: .*{cause}"):
        futures.pop(1).result(60)
    assert [future.result(60).reward for future in futures] == [1, 1]


def test_a_stuck_tool_starves_no_other_and_nothing_that_it_started_stays(stage, tmp_path):
    def run(stick: bool):
        if stick:
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            (tmp_path / f"{child.pid}").touch()
            child.wait()
        return os.getpid()

    on = stage(tools=[run], timeout=1.5)
    count = 8
    stuck = [on.submit(on.scripted(call("run", stick=True))) for _ in range(count)]
    until(lambda: len(list(tmp_path.iterdir())) == count)
    children = [psutil.Process(int(path.name)) for path in tmp_path.iterdir()]
    first = on.play(None, call("run", stick=False), "done").messages[2]["content"]
    assert not any(future.done() for future in stuck)
    for future in stuck:
        with pytest.raises(EpisodeFailedError, match=r"took over 1.5 s \(agent.timeout\)$"):
            future.result(60)
    until(lambda: not alive(children))
    assert on.play(None, call("run", stick=False), "done").messages[2]["content"] != first


def test_a_worker_that_is_killed_from_outside_costs_no_episode(stage, tmp_path):
    async def rollout(policy, row):
        (tmp_path / str(os.getpid())).touch()
        await policy.chat("q")
        return 1

    on = stage(rollout=rollout)
    held = Held(on.scripted("x"))
    futures = [on.submit(held) for _ in range(3)]
    until(lambda: len(held.waiting) == 3)
    os.kill(int(next(tmp_path.iterdir()).name), signal.SIGKILL)
    until(lambda: all(future.cancelled() for future, _ in held.waiting[:3]))
    held.release()
    assert [future.result(60).reward for future in futures] == [1, 1, 1]


def test_a_failed_episode_is_tried_again_from_its_start(stage):
    tries = []

    async def rollout(policy, row):
        tries.append(row.pop("level"))
        await policy.chat("q")
        return 1 / (len(tries) == 2)

    on = stage(retries=1)
    assert (on.play(rollout, "x").turns, tries) == (1, [1, 1])
    with pytest.raises(EpisodeFailedError, match=r"failed 2 times on row 1: ZeroDivisionError.*test_pool.py, line"):
        on.play(rollout, "x")


def test_a_function_that_blocks_the_callers_loop_fails_alone(stage):
    let_go = threading.Event()

    async def rollout(policy, row):
        await policy.chat("q")
        return let_go.wait(60) if row["guilty"] else 1

    on = stage(timeout=0.5)
    futures = [on.submit(on.scripted("x"), rollout, row("a row", guilty=at == 0)) for at in range(2)]
    with pytest.raises(EpisodeFailedError, match="held up the event loop"):
        futures[0].result(60)
    let_go.set()
    assert futures[1].result(60).reward == 1


def test_cancelling_an_episode_or_a_call_cancels_its_reply(stage):
    async def rollout(policy, row):
        with suppress(TimeoutError):
            await asyncio.wait_for(policy.chat("too slow"), 0.01)
        await policy.chat("q")

    on = stage()
    held = Held(on.scripted("x"))
    cancelled = on.submit(held, rollout)
    until(lambda: len(held.waiting) == 2)
    assert [future.cancelled() for future, _ in held.waiting] == [True, False]
    cancelled.cancel()
    until(held.waiting[1][0].cancelled)

    kept = on.submit(held, rollout)
    until(lambda: len(held.waiting) == 4)
    held.release()
    assert [span.turn for span in kept.result(60).spans] == [1, 1]


def test_the_generators_error_and_the_pools_end_reach_whoever_waits(stage):
    async def rollout(policy, row):
        await policy.chat("q")

    on = stage(retries=5)
    held = Held(on.scripted("x"))
    failed, stopped = on.submit(held, rollout), on.submit(held, rollout)
    until(lambda: len(held.waiting) == 2)
    held.waiting[0][0].set_exception(error := RunError("the replica is lost"))
    assert failed.exception(60) is error
    on.close()
    with pytest.raises(RunError, match="have been stopped"):
        stopped.result(60)


@pytest.mark.parametrize(
    ("owner", "name", "agent"),
    [
        (EpisodePool, "_deal", {}),
        (runner.Runner, "obey", {}),
        (runner.Runner, "_end", {}),
        (runner, "_PULSE_SECONDS", {"tools": [lambda: 1]}),
    ],
)
def test_an_error_of_the_pools_background_work_reaches_the_episodes(stage, monkeypatch, owner, name, agent):
    async def rollout(policy, row): ...

    monkeypatch.setattr(owner, name, None)
    with pytest.raises(RunError, match=r"(?s)background work.*NoneType"):
        stage(**agent).play(None if agent else rollout, "x")


def test_an_error_in_leaving_a_loop_reaches_the_episodes(stage, monkeypatch):
    async def rollout(policy, row):
        time.sleep(2)

    monkeypatch.setattr(InThisProcess, "_close", lambda _: {}["on purpose"])
    on = stage(timeout=0.1, retries=1)
    with pytest.raises(RunError, match="on purpose"):
        on.play(rollout)


def test_2000_episodes_are_under_way_at_once_in_little_memory(stage):
    async def rollout(policy, row):
        await policy.chat("q")
        return os.getpid()

    on = stage(rollout=rollout)
    worker = psutil.Process(int(on.play(None, "x").reward))
    before, held = worker.memory_info().rss, Held(on.scripted("x"))
    futures = [on.submit(held) for _ in range(2000)]
    until(lambda: len(held.waiting) == 2000, 60)
    assert worker.memory_info().rss - before < 2000 * 30_000
    held.release()
    assert all(future.result(60).turns == 1 for future in futures)
