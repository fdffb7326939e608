"""The driver's account of one replica: what it was given, and whether it is sampling."""

import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from shardwise.rl.generator.messages import Coming, Finishing, News, Siblings
from shardwise.rl.generator.worker import GeneratorWorker
from shardwise.rl.records.requests import Request, Response
from shardwise.rl.workers.remote import Pending, Remote
from shardwise.rl.workers.workers import LateError
from shardwise.weights.sync.connection import Pulled


@dataclass(eq=False)
class Ticket:
    """A reply that somebody waits for."""

    id: int
    request: Request
    home: int | None
    turn: int | None  # as for `Engine.add`
    future: Future[Response]

    @property
    def tokens(self) -> int:
        """The most that it can come to."""
        return len(self.request.prompt) + self.request.sampling.max_new_tokens


Share = list[list[Ticket]]
"""What a replica is given in one call: groups of requests that differ only in their seeds."""


class Replica:
    """Its owner calls it under one lock. Nothing here waits."""

    def __init__(self, remote: Remote[GeneratorWorker]) -> None:
        self.remote = remote
        self.capacity = 0  # until it has started
        self.pulled = Pulled(0, 0)
        self.tokens = 0  # of the replies that it owes
        self.owed: dict[int, tuple[Ticket, Share]] = {}  # by id, with the share that each came in
        self._calls: deque[Pending[Any]] = deque([remote.started])  # that nobody waits for
        self._news = remote.stream(GeneratorWorker.serve)
        self._rest: Pending[None] | None = remote.call(GeneratorWorker.come_to_rest)
        self._progressed = time.monotonic()

    @property
    def held(self) -> bool:
        return self._rest is not None

    @property
    def at_rest(self) -> bool:
        """Whether it is held and its engine is empty, so that its weights may change."""
        answer = self._rest.answer if self._rest else None
        return bool(answer and not answer.failure and not self._news.done())

    @property
    def room(self) -> int:
        """How many more replies it would start on now."""
        return 0 if self.held else self.capacity - len(self.owed)

    @property
    def has_news(self) -> bool:
        return bool(self._news.items) or self._news.done()

    def owe(self, group: list[Ticket], share: Share) -> None:
        """Add a group to a share that is about to be sent."""
        if not self.owed and not self.held:
            self._progressed = time.monotonic()
        share.append(group)
        for ticket in group:
            self.owed[ticket.id] = ticket, share
            self.tokens += ticket.tokens

    def send(self, share: Share) -> None:
        groups = [
            Siblings(group[0].request, {ticket.id: ticket.request.seed for ticket in group}, group[0].turn)
            for group in share
        ]
        self._calls.append(self.remote.call(GeneratorWorker.add, groups))

    def settle(self, id: int) -> None:
        """It no longer owes that reply."""
        if id in self.owed:
            ticket, _ = self.owed.pop(id)
            self.tokens -= ticket.tokens

    def abort(self, id: int) -> None:
        if id in self.owed:
            self.settle(id)
            self._calls.append(self.remote.call(GeneratorWorker.abort, id))

    def unfinished_shares(self) -> list[Share]:
        """Whole, and in the order in which they were sent."""
        return list({id(share): share for _, share in self.owed.values()}.values())

    def hold(self, finishing: Finishing, coming: Coming | None = None) -> None:
        """It starts no more replies at once. Those that have begun go on at least while it fetches `coming`."""
        if not self.held:
            self._calls.append(self.remote.call(GeneratorWorker.hold, "begun" if coming else finishing))
            self._rest = self.remote.call(GeneratorWorker.come_to_rest, finishing, coming)
            self._calls.append(self._rest)
            self._progressed = time.monotonic()

    def resume(self) -> None:
        self._calls.append(self.remote.call(GeneratorWorker.resume))
        self._rest, self._progressed = None, time.monotonic()

    def take_news(self, timeout: float) -> list[News]:
        """Also raises its error if a call has failed, or if it has had work and ended none for `timeout` seconds."""
        while self._calls and self._calls[0].done():
            self._calls.popleft().raise_if_failed()
        self._news.raise_if_failed()
        news = list(self._news.take_items())
        working = not self.at_rest if self.held else bool(self.owed)
        if news:
            self.capacity, self._progressed = news[-1].capacity, time.monotonic()
        elif working and time.monotonic() - self._progressed > timeout:
            work = "a reply" if self.remote.started.done() else "its start"
            raise LateError(f"{self.remote.name} took over {timeout:g} s for {work} (launch.timeout)")
        return news
