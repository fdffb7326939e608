"""Fetch first, and pause only to apply."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch

from shardwise import Publisher, Subscriber, SyncError
from shardwise.base import threads
from shardwise.weights.adapters.describe import describe
from shardwise.weights.sync.rounds import Round, StateWithRounds
from shardwise.weights.transport import delta_stream, tcp
from tests.sync.test_delta import SHAPE, Setup


def no_holder_is_asked():
    stack = ExitStack()
    for module, name in ((delta_stream, "serve_found"), (tcp, "serve_fetch")):
        stack.enter_context(mock.patch.object(module, name, side_effect=AssertionError))
    return stack


@pytest.mark.parametrize("options", [{"delta": True}, {"transport": "tcp"}], ids=["delta", "whole"])
def test_a_fetch_writes_nothing_and_its_pull_receives_nothing(options):
    with Setup(**options) as setup:
        setup.step(0)
        setup.pull()
        before = setup.target.clone()
        fetching = threads.start("fetch", setup.subscriber.fetch, 2, errors_to=threads.RESULT)
        setup.step(0.01)
        assert fetching.result(30) == 2
        assert torch.equal(setup.target, before) and setup.subscriber.version == 1
        with no_holder_is_asked():
            report = setup.pull()
        assert (report.delta, report.transport) == ("delta" in options, "tcp")
        assert report.bytes > 1000


@pytest.mark.parametrize(
    ("options", "share"), [({"delta": True}, 0.1), ({"delta": True}, 1), ({"transport": "tcp"}, 1)]
)
def test_what_does_not_fit_the_budget_comes_with_the_pull(monkeypatch, options, share):
    monkeypatch.setattr("shardwise.weights.transport.lanes.MAX_BATCH_BYTES", 4 << 10)
    budget = 64 << 10
    with Setup(budget=budget, **options) as setup:
        setup.step(0)
        setup.pull()
        setup.step(share)
        setup.subscriber.fetch(2)
        shelved = setup.subscriber._feed._reader.shelf.nbytes
        assert budget // 4 < shelved < budget - 4 * (4 << 10)
        report = setup.pull()
        assert report.bytes > shelved and report.delta == ("delta" in options)
        assert setup.subscriber._feed._reader.shelf.nbytes == 0


@pytest.mark.parametrize("budget", ["256MiB", "32KiB"])
def test_a_fetch_holds_no_lease_and_outlasts_its_base(budget):
    with Setup(delta=True, budget=budget) as setup:
        setup.step(0)
        setup.pull()
        setup.step(0.05)
        expected = setup.master[:, 111:].bfloat16()
        setup.subscriber.fetch(2)
        setup.step(0.01)  # takes the slot of version 1, and would wait for a lease on it
        assert setup.subscriber.pull(2, exact=True).delta
        assert torch.equal(setup.target, expected)


@pytest.mark.parametrize("options", [{"delta": True}, {"transport": "tcp"}], ids=["delta", "whole"])
def test_a_pull_of_another_version_uses_nothing_that_was_fetched(caplog, options):
    with Setup(**options) as setup:
        setup.step(0)
        setup.pull()
        setup.step(0.01)
        setup.subscriber.fetch(2)
        setup.step(0.01)
        assert setup.pull().bytes == SHAPE[0] * 500 * 2
    assert not caplog.records


def test_weights_that_change_after_the_fetch_fail_the_proof():
    with Setup(delta=True) as setup:
        setup.step(0)
        setup.pull()
        setup.step(0.01)
        setup.subscriber.fetch(2)
        setup.target[7, 7] += 1
        assert not setup.pull().delta


def test_a_fetch_whose_lease_is_revoked_keeps_nothing_and_leaves_the_weights_whole():
    source, target = torch.ones(9), torch.zeros(9)
    with (
        Publisher({"w": source}, "127.0.0.1:0", mode="direct", lease_seconds=0.01) as publisher,
        Subscriber({"w": target}, publisher.address, transport="tcp") as subscriber,
    ):
        publisher.push(1)
        subscriber.pull()
        publisher.push(2)
        serve = tcp.serve_fetch
        with (
            mock.patch.object(tcp, "serve_fetch", lambda *given: (publisher.reclaim(), serve(*given))),
            pytest.raises(SyncError, match="fetch of version 2 failed: the lease was revoked"),
        ):
            subscriber.fetch(2)
        assert (subscriber.version, subscriber._feed._reader.shelf.nbytes) == (1, 0)


def test_a_state_with_rounds_is_told_before_the_first_write_and_its_rounds_are_fetched_too():
    source = {name: torch.full((5,), float(at)) for at, name in enumerate("abc", 1)}
    in_place, scratch, events = torch.zeros(5), torch.zeros(5), []

    def rounds(budget):
        pieces = [describe({name: scratch}).pieces for name in "bc"]
        return [Round(each, [scratch], lambda: events.append(scratch[0].item())) for each in pieces], scratch.nbytes

    state = StateWithRounds({"a": in_place}, rounds, lambda: events.append(("begin", in_place[0].item())))
    with (
        Publisher(source, "127.0.0.1:0") as publisher,
        Subscriber(state, publisher.address, transport="tcp") as subscriber,
    ):
        publisher.push(1)
        subscriber.fetch()
        assert (events, scratch.any()) == ([], False)
        with no_holder_is_asked():
            subscriber.pull()
    assert (events, in_place[0]) == ([("begin", 0), 2, 3], 1)
