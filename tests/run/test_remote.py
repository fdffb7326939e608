"""Typed calls to a worker in another process."""

import asyncio
import multiprocessing
from collections.abc import AsyncIterator
from contextlib import closing
from functools import wraps

import numpy as np
import pytest

from shardwise.errors import DamagedCheckpointError, RunError
from shardwise.rl.records.arrays import Reals
from shardwise.rl.records.datum import Datum
from shardwise.rl.records.trajectory import Span, Trajectory
from shardwise.rl.workers import host
from shardwise.rl.workers.local import ForkedProcess
from shardwise.rl.workers.remote import Spec
from shardwise.rl.workers.workers import WorkerLostError, Workers
from tests.support.processes import Process


class Helper:
    def __init__(self, factor: float) -> None:
        self._factor, self._opened = factor, asyncio.Event()

    def scaled(self, data: list[Datum], column: str = "weights") -> list[Reals]:
        return [datum[column] * self._factor for datum in data]

    def echo(self, trajectory: Trajectory) -> Trajectory:
        return trajectory

    def fail(self, ours: bool) -> None:
        raise DamagedCheckpointError("torn") if ours else ZeroDivisionError("by nothing")

    async def behind_the_door(self) -> AsyncIterator[int]:
        yield 1
        await self._opened.wait()
        yield 2

    async def open_the_door(self) -> str:
        self._opened.set()
        return "open"


def in_a_driver(test):
    """Runs a test in a process that may fork, with a started helper."""

    @wraps(test)
    def run():
        with Process() as driver:
            driver.call(drive, test.__name__)

    del run.__wrapped__
    run.body = test
    return run


def drive(name):
    multiprocessing.current_process().daemon = False
    with closing(Workers(ForkedProcess, 20, 20)) as workers:
        globals()[name].body(workers, workers.start(Spec("the helper"), Helper, 2.0))


@in_a_driver
def test_arrays_and_records_arrive_as_they_were_sent(workers, helper):
    spans = [Span(None, 0, [5, 6]), Span(0, 0, [7], [-0.25], 3)]
    (back,) = workers.collect([helper.call(Helper.echo, Trajectory(spans, [{"role": "user"}], 0.5, "eos"))])
    assert (back.tokens.tolist(), back.tokens.dtype, back.version, back.reward) == ([7], np.int32, 3, 0.5)
    ((scaled,),) = workers.collect([helper.call(Helper.scaled, back.data(1.5), column="advantages")])
    assert scaled.tolist() == [0, 0, 3] and scaled.flags.writeable


@in_a_driver
def test_calls_overlap_and_end_in_any_order(workers, helper):
    waiting = helper.stream(Helper.behind_the_door)
    assert workers.collect([helper.call(Helper.scaled, [])]) == [[]]
    assert not waiting.done()
    assert workers.collect([helper.call(Helper.open_the_door)]) == ["open"]
    assert [item for _, item in workers.stream([waiting])] == [1, 2]


@in_a_driver
def test_a_cancelled_call_is_answered_even_if_it_had_not_begun(workers, helper):
    waiting = helper.stream(Helper.behind_the_door)
    waiting.cancel()
    with pytest.raises(RunError, match="behind_the_door was cancelled"):
        workers.collect([waiting])


@in_a_driver
def test_an_error_keeps_its_class_and_its_traceback(workers, helper):
    with pytest.raises(DamagedCheckpointError) as raised:
        workers.collect([helper.call(Helper.fail, True)])
    assert str(raised.value) == "torn"
    assert "raised in the helper" in raised.value.__notes__[0] and ", in fail" in raised.value.__notes__[0]
    with pytest.raises(RunError, match=r"(?s)the helper failed.*in fail.*ZeroDivisionError: by nothing"):
        workers.collect([helper.call(Helper.fail, False)])
    with pytest.raises(RunError, match="Expected `bool`, got `str`"):
        workers.collect([helper.call(Helper.fail, "yes")])


def lose_a_helper_that_cannot_answer():
    multiprocessing.current_process().daemon = False
    host.Host._send_item = host.Host._send_failure = lambda *_: 1 / 0
    with closing(Workers(ForkedProcess, 20, 20)) as workers, pytest.raises(WorkerLostError):
        workers.collect([workers.start(Spec("the helper"), Helper, 2.0).stream(Helper.behind_the_door)])


def test_a_worker_whose_answering_task_raises_ends():
    with Process() as driver:
        driver.call(lose_a_helper_that_cannot_answer)
