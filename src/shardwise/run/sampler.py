"""Turn rows into scored groups of episodes, in the background."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from shardwise.base import threads
from shardwise.config.sections import Config
from shardwise.errors import RunError
from shardwise.rl.agents.pool import EpisodeFailedError
from shardwise.rl.agents.station import Ask
from shardwise.rl.algorithms.weighting import overlong_shaping
from shardwise.rl.data.examples import Example
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.requests import Request, Response, sample_seed
from shardwise.rl.records.trajectory import RoutedPrompt, Span, Trajectory, add_reply
from shardwise.rl.rewards.messages import Moment, Score
from shardwise.rl.rewards.scorer import RewardFailedError
from shardwise.rl.rewards.tray import Classify, Tray
from shardwise.run.groups import Group
from shardwise.run.inputs import Inputs, check_answers
from shardwise.run.orders import Order
from shardwise.run.user_code import UserCode

_LEAST_GROUPS_FOR_A_RATE = 100

Result = TypeVar("Result")

log = logging.getLogger(__name__)


class _Begun(NamedTuple):
    """One row's samples under way: either single replies to `prompt`, or whole episodes."""

    example: Example
    text: str = ""
    prompt: Span | None = None
    replies: Sequence[Future[Response]] = ()
    episodes: Sequence[Future[Trajectory]] = ()


class Sampler:
    """Each group is scored as soon as it has ended. One that fails is dropped, if `scoring.drop_rate` allows that."""

    def __init__(self, config: Config, inputs: Inputs, user_code: UserCode, ask: Ask, classify: Classify) -> None:
        self._config, self._inputs = config, inputs
        self._user_code, self._ask, self._classify = user_code, ask, classify
        self._classifying = threads.Pool("classify", 1, errors_to=threads.RESULT)
        self._loop = threads.Loop("sampler")
        self._doubted: set[str] = set()  # the keys `val.passing` that have had their warning

    def start(self, order: Order) -> list[Future[Group | None]]:
        """A future for each row, which gives None if its group is dropped."""
        begun = self._loop.submit(self._begin(order))
        tray = Tray(len(order.examples), self._classify, self._classifying)

        async def finish(at: int) -> Group | None:
            try:
                rows = await asyncio.shield(asyncio.wrap_future(begun))
                return await self._finish(rows[at], order, tray, at)
            finally:
                tray.done_with(at)

        return [self._loop.submit(finish(at)) for at in range(len(order.examples))]

    def start_all(self, order: Order, then: Callable[[list[Group | None]], Result]) -> Future[Result]:
        """One future for all the rows, which gives what `then` makes of their groups."""

        async def finish_all() -> Result:
            groups = await threads.all_of(self.start(order))
            self.check_drops(groups.count(None), len(groups))
            return then(groups)

        return self._loop.submit(finish_all())

    def validate(self, finished: int) -> Future[list[Group]]:
        order = Order(self._inputs.val, self._config.val.n, self._inputs.val_sampling, finished, step=None)
        return self.start_all(order, self._checked_validation)

    def check_drops(self, dropped: int, groups: int) -> None:
        """Raise if too many of so many groups have been dropped."""
        if dropped > self._config.scoring.drop_rate * max(groups, _LEAST_GROUPS_FOR_A_RATE):
            raise RunError(
                f"the reward or the agent has failed on {dropped} of {groups} groups, over scoring.drop_rate"
            )

    def close(self) -> None:
        self._loop.close()
        self._classifying.shutdown(wait=False, cancel_futures=True)

    def _has_agent(self, example: Example, order: Order) -> bool:
        return bool(order.function or self._inputs.config_of(example).agent.named)

    async def _begin(self, order: Order) -> list[_Begun]:
        slots = range(order.first_slot, order.first_slot + len(order.examples))
        run_seed = self._config.run.seed
        seeds = [[sample_seed(run_seed, order.step, slot, place) for place in range(order.n)] for slot in slots]
        begun, single = {}, {}
        for at, (example, of_row) in enumerate(zip(order.examples, seeds, strict=True)):
            if self._has_agent(example, order):
                pool = self._user_code.pools[example.source_key]
                episodes = [pool.submit(example, seed, order.sampling, self._ask, order.function) for seed in of_row]
                begun[at] = _Begun(example, episodes=episodes)
            else:
                single[at] = of_row
        if single:
            begun |= self._begin_replies(order, single)
        return [begun[at] for at in range(len(order.examples))]

    def _begin_replies(self, order: Order, seeds: dict[int, list[int]]) -> dict[int, _Begun]:
        """For the rows at these places in the order.

        They are asked for together, so that the engine's batches, and their rounding, do not depend on the clock.
        """
        rows, requests = {}, []
        prompts = self._inputs.prompts([order.examples[at] for at in seeds], order.sampling)
        for (at, of_row), prompt in zip(seeds.items(), prompts, strict=True):
            span = Span(None, 0, as_ids(prompt.tokens), images=prompt.images)
            rows[at] = _Begun(order.examples[at], prompt.text, span)
            requests += [Request(span.tokens, seed, order.sampling, span.images) for seed in of_row]
        replies = iter(self._ask(requests, None))
        return {at: row._replace(replies=[next(replies) for _ in range(order.n)]) for at, row in rows.items()}

    async def _finish(self, row: _Begun, order: Order, tray: Tray, at: int) -> Group | None:
        try:
            if row.prompt:
                prompt, replies = RoutedPrompt(row.prompt), await threads.all_of(row.replies)
                trajectories = [self._single_turn(row, prompt.before(reply), reply) for reply in replies]
            else:
                trajectories = await threads.all_of(row.episodes)
            sampled_at = time.perf_counter()
            scores = await self._score(row.example, trajectories, order, tray, at)
        except (RewardFailedError, EpisodeFailedError) as error:
            if not self._config.scoring.drop_rate:
                raise
            log.warning("%s; its group is dropped", error)
            return None
        scores = [self._reward(*pair, order) for pair in zip(trajectories, scores, strict=True)]
        text = row.text or self._first_text(trajectories[0])
        return Group(row.example, text, trajectories, scores, sampled_at, time.perf_counter())

    def _single_turn(self, row: _Begun, prompt: Span, reply: Response) -> Trajectory:
        spans = [prompt]
        add_reply(spans, 0, 0, reply)
        messages = [*self._inputs.renderer.messages(row.example), {"role": "assistant", "content": reply.text}]
        return Trajectory(spans, messages, None, reply.stop_reason, reply.text)

    def _first_text(self, trajectory: Trajectory) -> str:
        tokens = trajectory.spans[0].tokens.tolist() if trajectory.spans else []
        return str(self._inputs.facts.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    async def _score(
        self, example: Example, trajectories: list[Trajectory], order: Order, tray: Tray, at: int
    ) -> list[Score]:
        """An episode's own reward, or else what its source's reward gives it. `at` is the row's place in the order."""
        given: list[Score] = []
        if unscored := [each for each in trajectories if each.reward is None]:
            check_answers(self._inputs.config_of(example), [example])
            moment = Moment(order.finished, self._inputs.steps, self._inputs.epoch_length / self._inputs.rows_a_step)
            panel = self._user_code.panels[example.source_key]
            asked = panel.ask(
                example, unscored, moment, partial(tray.put, at), of_agent=self._has_agent(example, order)
            )
            tray.done_with(at)
            given = await panel.scores(asked)
        return [given.pop(0) if each.reward is None else Score(each.reward, each.parts) for each in trajectories]

    def _reward(self, trajectory: Trajectory, score: Score, order: Order) -> Score:
        """Give the trajectory its reward, shaped by its longest reply unless this is validation."""
        algorithm, trajectory.reward = self._config.algorithm, score.total
        if algorithm.overlong_buffer and order.step is not None:
            limit = order.sampling.max_new_tokens
            longest = _longest_reply(trajectory)
            penalty = overlong_shaping(longest, limit, algorithm.overlong_buffer, algorithm.overlong_penalty)
            trajectory.reward += penalty
            score = replace(score, parts={**score.parts, "overlong": penalty})
        trajectory.parts = score.parts
        return score

    def _checked_validation(self, found: list[Group | None]) -> list[Group]:
        groups = [group for group in found if group]
        if not groups:
            raise RunError(f"all {len(found)} validation groups failed")
        for name, source in self._inputs.sources.items():
            key, passing = source.key("val.passing"), source.config.val.passing
            own = [group for group in groups if group.example.source_key == name]
            if key not in self._doubted and (part := _held_back_part(own, passing)):
                self._doubted.add(key)
                log.warning(
                    "no validation sample reaches %s=%g, so pass@k is 0, though the reward's part %r does. "
                    "If other parts hold right answers below it, lower %s",
                    *(key, passing, part, key),
                )
        return groups


def _longest_reply(trajectory: Trajectory) -> int:
    lengths: Counter[int] = Counter()
    for span in trajectory.spans:
        if span.sampled:
            lengths[span.turn] += len(span.tokens)
    return max(lengths.values(), default=0)


def _held_back_part(groups: list[Group], passing: float) -> str | None:
    """If no sample passes, a part of the reward that by itself would have."""
    scores = [score for group in groups for score in group.scores]
    if any(score.total >= passing for score in scores):
        return None
    return next((name for score in scores for name, value in score.parts.items() if value == passing), None)
