"""Where episodes run, as the pool sees it: in a worker, or on a thread of this process."""

import concurrent.futures
import time
from collections import deque
from collections.abc import Mapping
from typing import Protocol

from shardwise.base import threads
from shardwise.rl.agents.agents import Agent
from shardwise.rl.agents.board import Board
from shardwise.rl.agents.episode import Model
from shardwise.rl.agents.orders import AgentFacts, News, Order, Rules
from shardwise.rl.agents.runner import Runner
from shardwise.rl.agents.worker import EpisodeWorker
from shardwise.rl.workers.messages import BEAT_SECONDS
from shardwise.rl.workers.remote import Pending, Spec
from shardwise.rl.workers.workers import Workers

_CLOSING_SECONDS = 2.0


class Venue(Protocol):
    name: str
    board: Board
    ready: bool

    def send(self, orders: list[Order], agents: Mapping[int, Agent]) -> None:
        """`agents` has, by number, those of the episodes that do not run the config's."""

    def has_news(self) -> bool: ...

    def take_news(self) -> list[News]: ...

    def ending(self) -> str | None:
        """How it died, or None while it lives."""

    def holders(self) -> set[int]:
        """The episodes that may be what holds up the loop."""

    def stop(self) -> None: ...


class InWorker:
    def __init__(self, workers: Workers, rules: Rules, name: str) -> None:
        self.name, self.board, self.ready = name, Board(), False
        self._workers = workers
        spec = Spec(name, sharing=rules.agent.workers, guarded=True)
        self._remote = workers.start(spec, EpisodeWorker, rules, self.board.path)
        self._news = self._remote.stream(EpisodeWorker.news)
        self._calls: deque[Pending[None]] = deque([self._remote.started])

    def describe(self) -> AgentFacts:
        """Waits for the worker to start."""
        self._workers.collect([self._remote.started])
        return self._workers.collect([self._remote.call(EpisodeWorker.describe)])[0]

    def send(self, orders: list[Order], agents: Mapping[int, Agent]) -> None:
        self._calls.append(self._remote.call(EpisodeWorker.obey, orders))

    def has_news(self) -> bool:
        return bool(self._news.items)

    def take_news(self) -> list[News]:
        has_failed = self._news.done()  # read first, so that an error of the start, which causes this one, is seen
        while self._calls and self._calls[0].done():
            self._calls.popleft().raise_if_failed()
        if has_failed:
            self._news.raise_if_failed()
        items = list(self._news.take_items())
        self.ready = self.ready or bool(items)
        return [news for item in items for news in item]

    def ending(self) -> str | None:
        return self._remote.process.ending()

    def holders(self) -> set[int]:
        lock_is_free = time.monotonic() - self._remote.heard < 1.5 * BEAT_SECONDS  # as a thread sends the beats
        return self.board.on_the_loop() if lock_is_free else self.board.not_waiting_for_the_lock()

    def stop(self) -> None:
        self._workers.stop(self._remote)
        self.board.close()


class InThisProcess:
    """Code that is stuck here cannot be ended, only left behind."""

    def __init__(self, workers: Workers, model: Model) -> None:
        self.name, self.board, self.ready = "the event loop of Session.rollout", Board(), True
        self._workers = workers
        self._news: deque[News] = deque()
        self._loop = threads.Loop("episode-loop")

        async def make_runner() -> Runner:
            return Runner(model, self.board, self._tell, workers.failures)

        self._runner = self._loop.submit(make_runner()).result()  # nothing else has the loop yet

    def send(self, orders: list[Order], agents: Mapping[int, Agent]) -> None:
        self._loop.loop.call_soon_threadsafe(self._obey, orders, agents)

    def has_news(self) -> bool:
        return bool(self._news)

    def take_news(self) -> list[News]:
        return [self._news.popleft() for _ in range(len(self._news))]

    def ending(self) -> str | None:
        return None

    def holders(self) -> set[int]:
        return self.board.on_the_loop()

    def stop(self) -> None:
        """A loop that is held up is not waited for."""
        closing = threads.start("loop-closer", self._close, errors_to=self._workers.failures)
        closing.join(0 if self.holders() else _CLOSING_SECONDS)
        self.board.close()

    def _obey(self, orders: list[Order], agents: Mapping[int, Agent]) -> None:
        try:
            self._runner.obey(orders, agents.__getitem__)
        except Exception as error:  # the loop would only log it
            self._workers.failures.record("episode-loop", error)

    def _close(self) -> None:
        concurrent.futures.wait([self._loop.submit(self._runner.close())], _CLOSING_SECONDS)
        self._loop.close()

    def _tell(self, news: News) -> None:
        self._news.append(news)
        self._workers.wake()
