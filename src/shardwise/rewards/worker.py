"""Runs a reward function on the main thread of its own process, where `signal.alarm` works and a hang can be ended."""

import asyncio
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from shardwise import plugins
from shardwise.rewards import verl
from shardwise.rewards.builtin import BUILT_IN
from shardwise.rewards.forms import BadResultError, Caller
from shardwise.rewards.messages import Form, Outcome, Score, Task
from shardwise.rewards.settings import ScoringSettings

passed_from_python: dict[str, Callable[..., Any]] = {}
"""By name. A worker that is forked from the driver finds them here, so nothing is pickled."""


class RewardWorker:
    def __init__(self, reward: str, settings: ScoringSettings) -> None:
        self._name, self._settings = reward, settings
        self._caller = None
        if reward not in BUILT_IN:
            known = {verl.NAME: verl.by_data_source, **passed_from_python}
            function = known[reward] if reward in known else plugins.load("reward", reward)
            self._caller = Caller(reward, function, settings.kwargs)
        self._loop = asyncio.new_event_loop()  # one for good, as a client may be bound to it

    def form(self) -> Form:
        return self._caller.form if self._caller else Form(batched=False, concurrent=False)

    def score(self, tasks: list[Task]) -> Iterator[Outcome]:
        """Each outcome as soon as it is known."""
        if not self.form().concurrent:
            yield from (self._outcome(at, task, self._call) for at, task in enumerate(tasks))
            return
        slots = asyncio.Semaphore(self._settings.concurrency)
        places = {self._loop.create_task(self._await(task, slots)): at for at, task in enumerate(tasks)}
        while places:
            done, _ = self._loop.run_until_complete(asyncio.wait(places, return_when=asyncio.FIRST_COMPLETED))
            for future in done:
                at = places.pop(future)
                yield self._outcome(at, tasks[at], lambda _, future=future: future.result())  # type: ignore[misc]

    def _call(self, task: Task) -> Any:
        if self._caller is None:
            return BUILT_IN[self._name](task.completions[0], task.answer or "")
        result = self._caller.call(task)
        return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result

    async def _await(self, task: Task, slots: asyncio.Semaphore) -> Any:
        assert self._caller
        async with slots:
            try:
                async with asyncio.timeout(self._settings.timeout) as limit:
                    return await self._caller.call(task)
            except TimeoutError:
                if limit.expired():
                    raise BadResultError(f"it took over {self._settings.timeout:g} s (scoring.timeout)") from None
                raise

    def _outcome(self, at: int, task: Task, result_of: Callable[[Task], Any]) -> Outcome:
        try:
            result = result_of(task)
            return Outcome(at, self._caller.scores(result, task) if self._caller else [Score(result)])
        except BadResultError as error:
            return Outcome(at, [], str(error))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return Outcome(at, [], plugins.describe_failure(error))
