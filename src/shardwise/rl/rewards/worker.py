"""Runs a reward function on the main thread of its own process, where `signal.alarm` works and a hang can be ended."""

import asyncio
from collections.abc import Awaitable, Iterator
from typing import Any

from shardwise.base import plugins, threads
from shardwise.base.text import encodable
from shardwise.rl.records.results import BadResultError
from shardwise.rl.rewards.messages import CallForm, Outcome, RewardCall, RewardRow
from shardwise.rl.rewards.reward import Reward, Scoring
from shardwise.rl.rewards.settings import ScoringSettings

_TURN_SECONDS = 0.02  # that async calls run before the driver can add more


class RewardWorker:
    def __init__(
        self, rewards: list[str], settings: ScoringSettings, columns: list[str] | None, has_company: bool = False
    ) -> None:
        self._settings = settings
        self._reward = Reward(rewards, settings, columns, has_company=has_company)
        self._loop = asyncio.new_event_loop()  # one for good, as a client may be bound to it
        self._under_way: set[asyncio.Task[Outcome]] = set()
        self._rows: dict[int, RewardRow] = {}

    def form(self) -> CallForm:
        return self._reward.form

    def score(self, tasks: list[RewardCall], rows: dict[int, RewardRow]) -> Iterator[Outcome]:
        """Each outcome as soon as it is known. `rows` has the tasks' rows, but for those that the tasks before had.

        Async calls get only a short turn. Those that have not ended go on in the next, for which no tasks are needed.
        """
        if tasks:
            self._rows = {task.row: rows.get(task.row) or self._rows[task.row] for task in tasks}
        if not self.form().concurrent:
            yield from (self._call(task, self._rows[task.row]) for task in tasks)
            return
        for task in tasks:
            work = self._await(task, self._rows[task.row])
            self._under_way.add(threads.start_task("reward", work, errors_to=threads.RESULT, loop=self._loop))
        turn = asyncio.wait(self._under_way, timeout=_TURN_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        ended, self._under_way = self._loop.run_until_complete(turn)
        yield from (each.result() for each in ended)

    def _call(self, task: RewardCall, row: RewardRow) -> Outcome:
        try:
            scoring = Scoring(self._reward, task, row)
            resolved = self._loop.run_until_complete(_all_of(scoring.awaited)) if scoring.awaited else []
            return Outcome(task.number, scoring.scores(resolved))
        except BaseException as error:  # such as `sys.exit` in code that the function runs
            return _failed(task, error)

    async def _await(self, task: RewardCall, row: RewardRow) -> Outcome:
        limit = asyncio.timeout(self._settings.timeout)
        try:
            async with limit:
                scoring = Scoring(self._reward, task, row)
                resolved = await _all_of(scoring.awaited)
            return Outcome(task.number, scoring.scores(resolved))
        except BaseException as error:
            if limit.expired():
                return Outcome(task.number, [], f"it took over {self._settings.timeout:g} s (scoring.timeout)")
            return _failed(task, error)


async def _all_of(awaited: list[Awaitable[Any]]) -> list[Any]:
    """All end before the first error is raised, so that none is left running."""

    async def caught(one: Awaitable[Any]) -> tuple[Any, BaseException | None]:
        try:
            return await one, None
        except BaseException as error:  # from a task of its own, `SystemExit` would end the loop
            return None, error

    ends = await asyncio.gather(*map(caught, awaited))
    for _, error in ends:
        if error is not None:
            raise error
    return [result for result, _ in ends]


def _failed(task: RewardCall, error: BaseException) -> Outcome:
    cause = str(error) if isinstance(error, BadResultError) else plugins.describe_failure(error)
    return Outcome(task.number, [], encodable(cause))
