"""A process that runs the config's agent, on the event loop of its main thread."""

import asyncio
import contextlib
import resource
import sys
from collections.abc import AsyncIterator
from functools import cached_property
from pathlib import Path

from shardwise.base import threads
from shardwise.rl.agents import agents
from shardwise.rl.agents.board import Board
from shardwise.rl.agents.episode import Model
from shardwise.rl.agents.orders import AgentFacts, News, Order, Rules
from shardwise.rl.agents.runner import Runner
from shardwise.rl.model import files
from shardwise.rl.model.prompting import make_renderer

# After each system call the loop waits this long for every thread that computes. Python's own interval is 5 ms.
_SWITCH_SECONDS = 0.0002


class EpisodeWorker:
    def __init__(self, rules: Rules, board: str) -> None:
        self._board = Board(board)
        self._agent = agents.load(rules.agent)
        folder = Path(rules.model_folder)
        facts = files.read_facts(folder)
        self._model = Model.of(rules, make_renderer(folder, facts, rules.data, rules.image_options), facts.tokenizer)
        self._news: list[News] = []
        self._changed = asyncio.Event()
        self._failures = threads.Failures(wake=lambda _: self._changed.set())
        _allow_many_connections()
        sys.setswitchinterval(_SWITCH_SECONDS)

    def describe(self) -> AgentFacts:
        return self._agent.description

    def obey(self, orders: list[Order]) -> None:
        self._runner.obey(orders, lambda _: self._agent)

    async def news(self) -> AsyncIterator[list[News]]:
        """For as long as the process lives. The first item says that it is ready."""
        self.obey([])
        while True:
            news, self._news = self._news, []
            yield news
            await self._changed.wait()
            self._changed.clear()
            self._failures.check()

    @cached_property
    def _runner(self) -> Runner:
        """Made on the loop, which does not run yet when the constructor does."""
        return Runner(self._model, self._board, self._tell, self._failures)

    def _tell(self, news: News) -> None:
        self._news.append(news)
        self._changed.set()


def _allow_many_connections() -> None:
    """Each episode may have some, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
