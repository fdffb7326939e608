"""Background work hands its error to someone who waits."""

import asyncio
import threading

import pytest

from shardwise.base import threads
from shardwise.errors import InputError, RunError, SyncError


def fail(error):
    raise error


async def fail_later(error):
    raise error


def on_a_thread(error, errors_to):
    job = threads.start("probe", fail, error, errors_to=errors_to)
    assert job.join(10)
    return job


def in_a_pool(error, errors_to):
    with threads.Pool("probe", 1, errors_to=errors_to) as pool:
        return pool.submit(fail, error)


def as_a_task(error, errors_to):
    async def run():
        task = threads.start_task("probe", fail_later(error), errors_to=errors_to)
        await asyncio.wait([task])
        return task

    return asyncio.run(run())


WAYS = pytest.mark.parametrize("way", [on_a_thread, in_a_pool, as_a_task])


@WAYS
def test_a_result_raises_the_error_itself(way):
    with pytest.raises(KeyError, match="lost"):
        way(KeyError("lost"), threads.RESULT).result()


@WAYS
def test_the_first_failure_wakes_the_waiters_once_and_stays(way):
    woken = []
    failures = threads.Failures(woken.append, SyncError)
    failures.check()
    way(KeyError("first"), failures)
    way(KeyError("second"), failures)
    for _ in range(2):
        with pytest.raises(SyncError, match=r"(?s)'probe' failed.*in fail.*KeyError: 'first'"):
            failures.check()
    assert woken == [failures.first]


@WAYS
def test_our_own_errors_keep_their_kind(way):
    failures = threads.Failures()
    way(InputError("row 3"), failures)
    with pytest.raises(InputError, match=r"^row 3$"):
        failures.check()


def test_an_exit_on_a_thread_is_a_failure_too():
    failures = threads.Failures()
    on_a_thread(SystemExit(0), failures)
    with pytest.raises(RunError, match="SystemExit"):
        failures.check()


def test_work_that_ends_or_is_cancelled_is_no_failure():
    failures, go = threads.Failures(), threading.Event()
    job = threads.start("probe", go.wait, 10, errors_to=failures)
    with threads.Pool("probe", 1, errors_to=failures) as pool:
        pool.submit(go.wait, 10)
        assert pool.submit(fail, KeyError()).cancel()
        assert not job.join(0)
        go.set()
    assert job.result(10) is True
    assert failures.first is None


def test_closing_a_loop_ends_its_work_with_an_error():
    loop = threads.Loop("helper")
    assert loop.submit(asyncio.sleep(0, "done")).result(10) == "done"
    endless = loop.submit(asyncio.sleep(1000))
    loop.close()
    with pytest.raises(RunError, match="the helper has been stopped"):
        endless.result(10)
    with pytest.raises(RunError, match="the helper has been stopped"):
        loop.submit(asyncio.sleep(0))
