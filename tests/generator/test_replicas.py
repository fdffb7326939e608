"""`Generator.submit` and `Refit`, with real replicas. A model and its publisher stand in for the trainer."""

import concurrent.futures
import multiprocessing
import os
import signal
import time
from concurrent.futures import Future
from contextlib import ExitStack, closing
from unittest import mock

import pytest
from msgspec.structs import replace

from shardwise import InputError, Publisher, RunError
from shardwise.config.parsing import parse
from shardwise.rl.generator.builtin.scheduler import Scheduler
from shardwise.rl.generator.dealer import Dealer
from shardwise.rl.generator.keeper import Keeper
from shardwise.rl.generator.replica import Replica, Ticket
from shardwise.rl.generator.settings import WeightFiles
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.requests import Request, Sampling
from shardwise.rl.workers.local import ForkedProcess
from shardwise.rl.workers.placement import place
from shardwise.rl.workers.workers import Workers
from shardwise.run import refit as refitting
from shardwise.run.footprint.memory import Arrangement
from shardwise.run.generator_setup import start_generator
from shardwise.weights.sync.connection import Connection
from tests.generator.test_step import worker_for
from tests.support import models
from tests.support.processes import Process
from tests.support.replies import Prompted, from_worker, logprobs_by, requests_of, sampled

SAMPLING = Sampling(0.7, 3, 46, (), ())
LONG = 120  # tokens, of which each takes a few milliseconds
PATIENCE = 30


class OneRank:
    def __init__(self, mode):
        self.model, self.mode, self.parked, self._publisher = models.build(seed=0), mode, [], None

    @property
    def address(self):
        self._publisher = self._publisher or Publisher(self.model, "127.0.0.1:0", mode=self.mode)
        return self._publisher.address

    def become(self, version):
        if self._publisher:
            self._publisher.reclaim()
        self.model.load_state_dict(models.build(seed=version).state_dict())

    def push(self, version):
        assert self.address
        self._publisher.push(version)
        return 0

    def unpublish(self):
        publisher, self._publisher = self._publisher, None
        if publisher:
            publisher.close()

    def park(self, part):
        self.parked.append(part)

    def unpark(self, part):
        pass


class Rig:
    def __init__(self, stack, folder):
        self._stack, self._folder = stack, folder
        self._workers = stack.enter_context(closing(Workers(ForkedProcess, PATIENCE, PATIENCE)))

    def patch(self, owner, name, value):
        """Also in the replicas that start afterwards."""
        self._stack.enter_context(mock.patch.object(owner, name, value))

    def start(self, *settings, parks=False, from_files=False, **options):
        config = parse([f"model.path={self._folder}", *settings], needs_data=False)
        placement, arrangement = place(1, config.generator.replicas, 1, 1, 0, parks), Arrangement(parks=parks)
        self.generator = start_generator(
            self._workers,
            config,
            self._folder,
            placement,
            200,
            arrangement=arrangement,
            from_files=from_files,
            **options,
        )
        self._stack.callback(self.generator.stop)
        if not from_files:
            self.trainer = OneRank(config.sync.mode)
            self._stack.callback(self.trainer.unpublish)
            self.refit = refitting.start_refit(config, self.trainer, self.generator, arrangement)
            self.refit.publish(0)

    def ask(self, *lengths, home=None):
        return self.generator.submit([request(at, length) for at, length in enumerate(lengths)], home)

    def update(self, version):
        with self.refit.training(updates=True):
            self.trainer.become(version)

    def sync(self, version):
        self.update(version)
        self.refit.publish(version)


def request(seed, length):
    return Request(as_ids([0, 5 + seed % 30, 9]), seed, replace(SAMPLING, max_new_tokens=length))


def versions(future):
    return [part.version for part in future.result(PATIENCE).parts]


def assert_each_part_is_its_version_s(future, seed):
    context = request(seed, 1).prompt.tolist()
    for part in future.result(PATIENCE).parts:
        expected = logprobs_by(models.build(seed=part.version), context, part.tokens, SAMPLING)
        assert part.logprobs.tolist() == pytest.approx(expected, abs=1e-4)
        context += part.tokens.tolist()


def in_a_driver(test):
    """Runs a test in a process that may fork. Its first argument is a `Rig`, and pytest gives it `case`."""

    def run(driver, tiny, case):
        driver.call(drive, test.__name__, tiny(), case)

    run.__doc__, run.body = test.__doc__, test
    return run


def drive(name, folder, case):
    step = Scheduler.step
    with ExitStack() as stack:
        rig = Rig(stack, folder)
        rig.patch(Scheduler, "step", lambda self: time.sleep(0.002) or step(self))
        globals()[name].body(rig, case)


def prepare_to_fork(folder):
    """One replica here imports all that the others will need."""
    multiprocessing.current_process().daemon = False
    from_worker(worker_for(folder, files=WeightFiles()), [Prompted((0, 5), (1,))], SAMPLING)


@pytest.fixture(scope="module")
def driver(tiny):
    with Process() as process:
        process.call(prepare_to_fork, tiny())
        yield process


@pytest.fixture
def case():
    return None


@in_a_driver
def test_a_generator_from_files_answers_at_once_and_every_future_ends(rig, _):
    rig.start(from_files=True, version=7)
    unwanted, short, endless = rig.ask(LONG, 9, LONG)
    assert unwanted.cancel()
    assert concurrent.futures.wait([unwanted], 0).done == {unwanted}
    response = short.result(PATIENCE)
    assert response.text == models.tokenizer().decode(response.parts[0].tokens, skip_special_tokens=True)
    assert (versions(short), response.stop_reason) == ([7], "length")
    assert [ticket.future for ticket, _ in rig.generator.replicas[0].owed.values()] == [endless]

    for prompt, length, fault in (([], 1, "at least one token"), ([3], 200, "more than the 200"), ([46], 1, "id 46")):
        with pytest.raises(InputError, match=fault):
            rig.generator.submit([Request(as_ids(prompt), 0, replace(SAMPLING, max_new_tokens=length))])
    rig.generator.stop()
    for future in (endless, *rig.ask(1)):
        assert "has been stopped" in str(future.exception(0))


@pytest.mark.parametrize("case", ["rollout.ahead=0", "rollout.ahead=1", "parks"])
@in_a_driver
def test_at_a_sync_begun_replies_finish_and_queued_ones_take_the_new_weights(rig, case):
    rig.start("generator.batch=2", *[case] if "=" in case else [], parks=case == "parks")
    futures = rig.ask(1, LONG, LONG, 5)
    futures[0].result(PATIENCE)
    time.sleep(0.05)  # for the third to take the first one's row
    rig.sync(1)
    futures += rig.ask(2)
    assert [versions(future) for future in futures[:2] + futures[3:]] == [[0], [0], [1], [1]]
    assert_each_part_is_its_version_s(futures[3], 3)


@pytest.mark.parametrize("case", ["rollout.ahead=0", "rollout.ahead=1", "parks"])
@in_a_driver
def test_a_reply_goes_on_across_a_sync_and_no_cache_outlives_its_weights(rig, case):
    rig.start("rollout.in_flight=continue", *[case] if "=" in case else [], parks=case == "parks")
    short, long = rig.ask(1, LONG, home=3)
    short.result(PATIENCE)
    rig.sync(1)
    (again,) = rig.ask(4, home=3)
    assert (versions(long), versions(again)) == ([0, 1], [1])
    assert sum(len(part.tokens) for part in long.result().parts) == LONG
    assert_each_part_is_its_version_s(long, 1)
    assert_each_part_is_its_version_s(again, 0)


@pytest.mark.parametrize("case", ["works", "fails"])
@in_a_driver
def test_running_ahead_a_replica_samples_on_while_it_fetches(rig, case):
    fetch, may_end = Connection.fetch, multiprocessing.get_context("fork").Event()

    def slow_fetch(connection, address, version, timeout):
        assert may_end.wait(PATIENCE)
        fetch(connection, address, version, timeout) if case == "works" else {}["on purpose"]

    rig.patch(Connection, "fetch", slow_fetch)
    rig.start("rollout.ahead=1", "rollout.in_flight=continue", "sync.delta=true", "generator.batch=3")
    short, middling, long = rig.ask(1, LONG // 2, LONG + 70)
    short.result(PATIENCE)
    may_end.clear()
    rig.sync(1)
    (later,) = rig.ask(1)
    assert versions(middling) == [0]
    may_end.set()
    if case == "fails":
        assert "on purpose" in str(long.exception(PATIENCE))
        return
    assert (versions(long), versions(later)) == ([0, 1], [1])
    assert_each_part_is_its_version_s(long, 2)


@pytest.mark.parametrize("case", ["staged", "direct"])
@in_a_driver
def test_a_trainer_that_takes_turns_may_be_called_in_any_order(rig, mode):
    rig.patch(refitting, "_PATIENCE_SECONDS", 0.3)
    rig.start("rollout.in_flight=continue", f"sync.mode={mode}", parks=True)
    short, long = rig.ask(1, LONG)
    short.result(PATIENCE)
    rig.trainer.parked.clear()
    for _ in range(3):
        with rig.refit.training():
            time.sleep(0.06)
        time.sleep(0.06)
    assert (rig.trainer.parked, long.done()) == ([], False)
    assert versions(long) == [0, 0]  # it goes on by itself

    rig.update(1)
    (unsynced,) = rig.ask(3)
    if mode == "direct":
        with pytest.raises(InputError, match=r"Call sync\(\) after optim_step\(\)"):
            unsynced.result(PATIENCE)
    else:
        assert_each_part_is_its_version_s(unsynced, 0)
    for version in (1, 2):
        rig.refit.publish(version)
        assert versions(*rig.ask(3)) == [version]


@pytest.mark.parametrize("case", ["", "parks"])
@in_a_driver
def test_the_replies_of_a_lost_replica_come_again_bit_for_bit(rig, case):
    rig.start("generator.replicas=2", parks=case == "parks")
    groups = [Prompted(tuple(range(3, 5 + 2 * at)), (at, 50 + at)) for at in range(6)]
    requests = [
        each
        for at, group in enumerate(groups)
        for each in requests_of([group], replace(SAMPLING, max_new_tokens=40 if at > 1 else 2))
    ]

    def replies(lose):
        futures = rig.generator.submit(requests)
        futures[0].result(PATIENCE)
        if lose:
            os.kill(rig.generator.replicas[0].remote.process.pid, signal.SIGKILL)
        return [
            sampled(each, future.result(PATIENCE).parts, "") for each, future in zip(requests, futures, strict=True)
        ]

    first = rig.generator.replicas[0]
    assert replies(lose=False) == replies(lose=True)
    assert first not in rig.generator.replicas


@in_a_driver
def test_running_ahead_no_replica_is_idle_while_another_has_a_queue(rig, _):
    rig.start("generator.replicas=2", "generator.batch=2", "rollout.ahead=1", from_files=True)
    loads, deal = [], Dealer.deal

    def counting(dealer):
        deal(dealer)
        if all(replica.capacity and not replica.held for replica in dealer.replicas):
            loads.append((len(dealer._queue), [len(replica.owed) for replica in dealer.replicas]))

    rig.patch(Dealer, "deal", counting)
    for future in rig.ask(*[LONG if at in (0, 2, 4) else 2 for at in range(40)]):
        future.result(PATIENCE)
    assert max(max(owed) for _, owed in loads) == 2  # so neither ever has a queue of its own
    assert {tuple(owed) for waiting, owed in loads if waiting} == {(2, 2)}


def idle_replica():
    """Its remote only notes the calls."""
    replica = Replica(mock.Mock())
    replica.capacity = 99
    replica.resume()
    return replica


def test_a_replacement_samples_the_whole_share_again_as_a_smaller_batch_may_round_differently():
    dealer, new = Dealer([lost := idle_replica()], ahead=False), idle_replica()
    tickets = [Ticket(id, request(id, 5), None, None, Future()) for id in range(3)]
    dealer.add(tickets)
    lost.settle(0)
    tickets[0].future.set_result(None)
    dealer.replace(lost, new)
    _, groups = new.remote.call.call_args.args
    assert ([list(group.seeds) for group in groups], list(new.owed)) == ([[0], [1], [2]], [1, 2])


def test_a_synchronous_call_is_dealt_by_tokens_and_an_episode_keeps_its_replica():
    def dealer_of(count, ahead):
        return Dealer([idle_replica() for _ in range(count)], ahead=ahead)

    def owed(dealer):
        return [list(replica.owed) for replica in dealer.replicas]

    dealer = dealer_of(2, ahead=False)
    dealer.add(Ticket(id, request(id, length), None, None, Future()) for id, length in enumerate([90, 9, 9, 70, 9]))
    assert owed(dealer) == [[0, 4], [1, 2, 3]]

    dealer = dealer_of(2, ahead=True)
    for id, (home, length) in enumerate([(7, 90), (7, 90), (8, 9), (7, 9)]):
        dealer.add([Ticket(id, request(id, length), home, dealer.next_turn(home), Future())])
    assert owed(dealer) == [[0, 1, 3], [2]]


@pytest.mark.parametrize("case", ["deliver", "keep", "engine"])
@in_a_driver
def test_an_error_in_the_background_reaches_every_future(rig, where):
    owner, method = {"deliver": (Replica, "take_news"), "keep": (Keeper, "_set_going"), "engine": (Scheduler, "step")}[
        where
    ]
    rig.patch(owner, method, lambda *_: {}["on purpose"])
    rig.start(from_files=True)
    for future in rig.ask(3, 3):
        with pytest.raises(RunError, match="on purpose"):
            future.result(PATIENCE)


@in_a_driver
def test_a_replica_that_lives_but_ends_no_reply_runs_into_the_deadline(rig, _):
    rig.patch(Scheduler, "step", lambda _: [])
    rig.start(from_files=True)
    rig.generator.wait_until_started()
    rig.generator._timeout = 0.3
    with pytest.raises(RunError, match=r"generator 0 took over 0.3 s for a reply \(launch.timeout\)"):
        rig.ask(3)[0].result(PATIENCE)
