"""The episodes under way in one venue: their requests, their deadlines, and who is to blame if the venue is lost."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwise.base import threads
from shardwise.errors import InputError, RunError
from shardwise.rl.agents.agents import Agent
from shardwise.rl.agents.orders import Abandon, Asked, Begin, Deliver, Ended, Order, PackedExample
from shardwise.rl.agents.venues import Venue
from shardwise.rl.data.examples import Example
from shardwise.rl.records.requests import Request, Response, Sampling
from shardwise.rl.records.trajectory import Trajectory

Ask = Callable[[Sequence[Request], int | None], Sequence["Future[Response]"]]
"""The generator's `submit`: requests, and the number that keeps an episode on one replica."""

_HELD_UP_SECONDS = 1.0  # without a step of the loop
_LETTING_GO_SECONDS = 2.0  # for an episode that is cancelled at its deadline


@dataclass(eq=False)
class Assignment:
    """An episode that has been submitted, through all its tries."""

    example: Example
    seed: int
    sampling: Sampling
    ask: Ask
    agent: Agent | None  # unless it is the config's
    failures: int = 0
    not_before: float = 0.0  # for a retry
    outcome: "Future[Trajectory]" = field(default_factory=Future)

    def settle(self, result: Trajectory | BaseException) -> None:
        threads.settle(self.outcome, result)


@dataclass(eq=False)
class _Try:
    assignment: Assignment | None  # None once it is abandoned, until its code has let go
    deadline: float
    replies: dict[int, "Future[Response]"] = field(default_factory=dict)  # by turn


class Breakdown(NamedTuple):
    """Why a venue must be replaced, and what becomes of its episodes."""

    cause: str
    suspects: list[Assignment]
    others: list[Assignment]
    certain: bool  # that the one suspect is to blame


class Station:
    """Used on the pool's thread alone. Times are those of the pool's clock.

    Args:
        fail: is given an episode whose try has failed, and the cause.
        wake: ends the wait of the pool's thread.
    """

    def __init__(
        self,
        venue: Venue,
        timeout: float,
        now: float,
        fail: Callable[[Assignment, str], None],
        wake: Callable[[], None],
    ) -> None:
        self.venue = venue
        self.starting_since: float | None = now
        self.retired = False  # code is stuck in it, so it gets no more episodes
        self.tries: dict[int, _Try] = {}
        self._timeout, self._fail, self._wake = timeout, fail, wake
        self._overdue = f"it took over {timeout:g} s (agent.timeout)"
        self._orders: list[Order] = []
        self._agents: dict[int, Agent] = {}
        self._answered: deque[tuple[int, int]] = deque()  # episodes and turns, from the generator's threads
        self._steps, self._stepped_at = -1, now

    @property
    def is_needed(self) -> bool:
        return any(each.assignment for each in self.tries.values())

    def has_news(self) -> bool:
        return bool(self._answered) or self.venue.has_news()

    def begin(self, number: int, assignment: Assignment, now: float) -> None:
        try:
            example = PackedExample.of(assignment.example)
        except InputError as error:  # an image's file has gone
            assignment.settle(error)
            return
        self.tries[number] = _Try(assignment, now + self._timeout)
        self._orders.append(Begin(number, example, assignment.seed, assignment.sampling))
        if assignment.agent:
            self._agents[number] = assignment.agent

    def relay(self) -> None:
        """Pass requests to the generator, its replies to the venue, and trajectories to their futures."""
        for news in self.venue.take_news():
            current = self.tries.get(news.episode)
            if current is None:
                continue
            if isinstance(news, Ended):
                self._end(current, news)
            elif isinstance(news, Asked):
                self._ask(current, news)
            elif reply := current.replies.pop(news.turn, None):
                reply.cancel()
        while self._answered:
            self._deliver(*self._answered.popleft())
        if self._orders:
            self.venue.send(self._orders, self._agents)
            self._orders, self._agents = [], {}

    def watch(self, now: float) -> Breakdown | None:
        """Apply the deadlines, and abandon the episodes that nothing waits for."""
        if ending := self.venue.ending():
            running = self.venue.board.running()
            # The system kills whatever process has the most memory, whichever episode is running in it.
            return self._loss(f"{self.venue.name} {ending}", running, is_evidence="SIGKILL" not in ending)
        for number, current in self.tries.items():
            if current.assignment and current.assignment.outcome.done():
                self._abandon(number)
        if (steps := self.venue.board.steps) != self._steps or not self.tries:
            self._end_overdue(self._stepped_at, now)
            self._steps, self._stepped_at = steps, now
        elif now - self._stepped_at > _HELD_UP_SECONDS:
            return self._held_up(now)
        return None

    def close(self) -> None:
        for current in self.tries.values():
            _withdraw(current)
        self.venue.stop()

    def _ask(self, current: _Try, asked: Asked) -> None:
        if current.assignment is None:
            return
        try:
            (reply,) = current.assignment.ask([asked.request], asked.episode)
        except Exception as error:
            current.assignment.settle(error)
            return
        key = (asked.episode, asked.turn)

        def note(_: object) -> None:
            self._answered.append(key)
            self._wake()

        current.replies[asked.turn] = reply
        reply.add_done_callback(note)

    def _deliver(self, number: int, turn: int) -> None:
        """The generator's error is no failure of the episode, and goes to whoever waits for that."""
        current = self.tries.get(number)
        if not (current and current.assignment and (reply := current.replies.pop(turn, None))):
            return
        error = RunError("the generator has cancelled a reply") if reply.cancelled() else reply.exception()
        if error:
            current.assignment.settle(error)
        else:
            self._orders.append(Deliver(number, turn, reply.result()))

    def _end(self, current: _Try, ended: Ended) -> None:
        del self.tries[ended.episode]
        _withdraw(current)
        if current.assignment and ended.trajectory:
            current.assignment.settle(ended.trajectory)
        elif current.assignment:
            self._fail(current.assignment, ended.failure)

    def _abandon(self, number: int) -> None:
        self.tries[number].assignment = None
        _withdraw(self.tries[number])
        self._orders.append(Abandon(number))

    def _end_overdue(self, by: float, now: float) -> None:
        """`by` is a time since which the loop has taken a step, so that no other episode kept these from ending."""
        for number in [number for number, current in self.tries.items() if current.deadline < by]:
            if assignment := self.tries[number].assignment:
                self._abandon(number)
                self.tries[number].deadline = now + _LETTING_GO_SECONDS
                self._fail(assignment, self._overdue)
            else:
                del self.tries[number]
                self.retired = True

    def _held_up(self, now: float) -> Breakdown | None:
        """Time passes only for the episodes that may be the cause. The venue is lost once one of those has run out."""
        holders = self.venue.holders() & self.tries.keys() or set(self.tries)
        for number in self.tries.keys() - holders:
            self.tries[number].deadline += now - self._stepped_at
        self._stepped_at = now
        held = [self.tries[number] for number in holders]
        if any(each.deadline < now for each in held) or not any(each.assignment for each in held):
            return self._loss(f"{self._overdue}, and held up {self.venue.name}", holders, is_evidence=True)
        return None

    def _loss(self, cause: str, marked: set[int], *, is_evidence: bool) -> Breakdown:
        marked = marked & self.tries.keys()
        suspects, others = [], []
        for number, current in self.tries.items():
            if current.assignment and (number in marked or not marked):
                suspects.append(current.assignment)
            elif current.assignment:
                others.append(current.assignment)
        return Breakdown(cause, suspects, others, certain=is_evidence and len(marked) == len(suspects) == 1)


def _withdraw(current: _Try) -> None:
    while current.replies:
        current.replies.popitem()[1].cancel()
