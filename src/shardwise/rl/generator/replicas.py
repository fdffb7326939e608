"""All the generator's replicas, behind one way to ask for replies."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Concatenate

import numpy as np
from msgspec.structs import replace

from shardwise.base import threads
from shardwise.errors import InputError, RunError, ShardwiseError
from shardwise.rl.generator.dealer import Dealer
from shardwise.rl.generator.messages import Coming, Finishing
from shardwise.rl.generator.replica import Replica, Ticket
from shardwise.rl.generator.settings import GeneratorSetup
from shardwise.rl.generator.worker import GeneratorWorker
from shardwise.rl.records.requests import Request, Response
from shardwise.rl.workers.placement import Placement
from shardwise.rl.workers.remote import Arguments, Remote, Result, Spec
from shardwise.rl.workers.workers import Workers
from shardwise.weights.sync.connection import Pulled

_POLL_SECONDS = 0.05


class Generator:
    """Any thread may `submit`. The rest is for its `Keeper`, without which the replicas stay held."""

    def __init__(
        self, workers: Workers, setup: GeneratorSetup, placement: Placement, timeout: float, *, ahead: bool
    ) -> None:
        """`ahead` says that it works while the trainer does, in a run that need not repeat."""
        self._workers, self._setup, self._placement = workers, setup, placement
        self._timeout, self._ahead = timeout, ahead
        self._lock = workers.changed
        self._ids = itertools.count()
        self._open: dict[int, Ticket] = {}
        self.failures = threads.Failures(wake=self._end)
        self.replicas = [self._start(at) for at in range(len(placement.generator))]
        self._dealer = Dealer(self.replicas, ahead=ahead)
        threads.start("deliver", self._deliver, errors_to=self.failures)

    def submit(self, requests: Sequence[Request], home: int | None = None) -> list[Future[Response]]:
        """Ask for a reply to each request. Cancelling a future aborts its reply.

        A reply goes on across syncs, pauses and lost replicas. Every future ends: with its reply, or with the error
        that ended the generator.

        Args:
            requests: they are dealt out together. Neighbours with one `prompt` array have it read once.
            home: the number of their episode, whose requests keep one replica and reuse its cache.
        """
        for request in {(id(each.prompt), each.sampling): each for each in requests}.values():
            _check(request, self._setup.longest)
        with self._lock:
            turn = None if home is None else self._dealer.next_turn(home)
            tickets = [Ticket(next(self._ids), request, home, turn, Future()) for request in requests]
            for ticket in tickets:
                self._open[ticket.id] = ticket
                ticket.future.add_done_callback(partial(self._abort_if_cancelled, ticket.id))
            if not self.ended:
                self._dealer.add(tickets)
            self._lock.notify_all()
        if self.failures.first:
            self._end(self.failures.first)
        return [ticket.future for ticket in tickets]

    def stop(self) -> None:
        """End the replicas, and the futures that are still open. Calls on the replicas then do nothing."""
        self.failures.record("stop", RunError("the generator has been stopped"))
        with self._lock:
            replicas = self.replicas.copy()
            self.replicas.clear()
        for replica in replicas:
            self._workers.stop(replica.remote)

    @property
    def ended(self) -> bool:
        return self.failures.first is not None

    @property
    def has_requests(self) -> bool:
        return bool(self._open)

    @property
    def pulled(self) -> Pulled:
        """Each replica's last pull, together."""
        return Pulled.together([replica.pulled for replica in self.replicas])

    def check(self) -> None:
        """Raise if the generator has ended, or a replica is lost."""
        self.failures.check()
        self._workers.check(self._remotes())

    def wait_for(self, condition: Callable[[], bool], seconds: float) -> None:
        """Wait at most that long. `condition` is tried whenever a request comes or a worker answers."""
        with self._lock:
            self._lock.wait_for(condition, seconds)

    def wait_until_started(self) -> None:
        self._workers.collect([remote.started for remote in self._remotes()])

    def hold(self, finishing: Finishing, coming: Coming | None = None) -> None:
        """Have the replicas start no more replies. One that is held already goes on as it was told."""
        with self._lock:
            for replica in self.replicas:
                replica.hold(finishing, coming)

    def at_rest(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.at_rest]

    def wait_until_at_rest(self) -> None:
        """After `hold`. The thread that delivers keeps the deadline."""
        self._workers.wait_until(lambda: self.ended or self.at_rest() == self.replicas, self._remotes())
        if self.replicas:
            self.failures.check()

    def resume(self, replicas: Iterable[Replica]) -> None:
        with self._lock:
            for replica in replicas:
                replica.resume()
            self._dealer.deal()

    def pull(self, address: str, version: int, replicas: Sequence[Replica] | None = None) -> Pulled:
        """Have these replicas, or all, take exactly that version. They must not be sampling."""
        replicas = self.replicas.copy() if replicas is None else replicas
        calls = [replica.remote.call(GeneratorWorker.pull, address, version, self._timeout) for replica in replicas]
        for replica, pulled in zip(replicas, self._workers.collect(calls), strict=True):
            replica.pulled = pulled
        return self.pulled

    def on_all(
        self,
        method: Callable[Concatenate[GeneratorWorker, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> list[Result]:
        self.wait_until_started()
        return self._workers.collect([remote.call(method, *arguments, **keywords) for remote in self._remotes()])

    def snapshot_memory(self) -> list[str]:
        return self._workers.snapshot_memory(self._remotes())

    def replace(self, lost: Replica) -> None:
        """Start another in its place, held. The lost one's replies are asked again."""
        at = self.replicas.index(lost)
        self._workers.stop(lost.remote)
        new = self._start(at)
        with self._lock:
            if not self.ended:
                self._dealer.replace(lost, new)
                return
        self._workers.stop(new.remote)

    def refuse_held_replies(self, error: ShardwiseError) -> None:
        """End the replies that no running replica has with `error`. The generator can still be used."""
        with self._lock:
            running = {id for replica in self.replicas if not replica.held for id in replica.owed}
            tickets = [self._withdraw(id) for id in self._open.keys() - running]
        _fail(tickets, error)

    def _remotes(self) -> list[Remote[GeneratorWorker]]:
        return [replica.remote for replica in self.replicas]

    def _start(self, at: int) -> Replica:
        seat, placement = self._placement.generator[at], self._placement
        sharing = placement.sharing(seat.host, placement.generator, at_once=self._ahead)
        setup = replace(self._setup, name=f"generator {at}", devices=seat.devices)
        spec = Spec(setup.name, setup.generator.python, placement.environment, seat.host, sharing)
        return Replica(self._workers.start(spec, GeneratorWorker, setup))

    def _deliver(self) -> None:
        """Give the futures their replies. Their callbacks run outside the lock, and may submit."""
        while not self.ended:
            for ticket, response in self._take_replies():
                if ticket.future.set_running_or_notify_cancel():
                    ticket.future.set_result(response)
            self._workers.check()

    def _take_replies(self) -> list[tuple[Ticket, Response]]:
        """Wait briefly for replies, and fill the room that they leave."""
        replies = []
        with self._lock:
            self._lock.wait_for(lambda: any(replica.has_news for replica in self.replicas), _POLL_SECONDS)
            heard = [(replica, news) for replica in self.replicas for news in replica.take_news(self._timeout)]
            for replica, news in heard:
                for id, response in news.ended.items():
                    replica.settle(id)
                    if id in self._open:
                        replies.append((self._open[id], response))
            self._dealer.deal()
            for ticket, _ in replies:  # only now, so that an error above leaves no future out of reach
                del self._open[ticket.id]
        return replies

    def _withdraw(self, id: int) -> Ticket:
        for replica in self.replicas:
            replica.abort(id)
        return self._open.pop(id)

    def _abort_if_cancelled(self, id: int, future: Future[Response]) -> None:
        with self._lock:
            if future.cancelled() and id in self._open:
                self._withdraw(id)
                future.set_running_or_notify_cancel()  # for those in `concurrent.futures.wait`

    def _end(self, error: ShardwiseError) -> None:
        with self._lock:
            tickets, self._open = list(self._open.values()), {}
            self._lock.notify_all()
        _fail(tickets, error)


def _fail(tickets: Iterable[Ticket], error: ShardwiseError) -> None:
    for ticket in tickets:
        if ticket.future.set_running_or_notify_cancel():
            ticket.future.set_exception(error)


def _check(request: Request, longest: int) -> None:
    """Refuse what would end an engine, and every other reply with it."""
    prompt, sampling = request.prompt, request.sampling
    if not len(prompt) or sampling.max_new_tokens < 1:
        raise InputError("a request needs a prompt of at least one token, and room for at least one more")
    if len(prompt) + sampling.max_new_tokens > longest:
        raise InputError(
            f"a prompt of {len(prompt)} tokens and {sampling.max_new_tokens} new ones "
            f"are more than the {longest} that the generator holds"
        )
    unusual = prompt[(prompt < 0) | (prompt >= sampling.vocabulary)]
    if len(unknown := np.setdiff1d(unusual, sampling.banned)):
        raise InputError(f"a prompt has the id {unknown[0]}, but the vocabulary has {sampling.vocabulary} ids")
