"""Turn rows into scored groups of episodes, in the background."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from shardwise.base import threads
from shardwise.config.sections import Config
from shardwise.errors import RunError
from shardwise.rl.agents.pool import EpisodeFailedError, EpisodePool
from shardwise.rl.agents.station import Ask
from shardwise.rl.algorithms.weighting import overlong_shaping
from shardwise.rl.data.examples import Example
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.requests import Request, Response, sample_seed
from shardwise.rl.records.trajectory import Span, Trajectory, add_reply
from shardwise.rl.rewards.messages import Moment, Score
from shardwise.rl.rewards.scorer import RewardFailedError, Scorer
from shardwise.run.groups import Group
from shardwise.run.inputs import Inputs, check_answers
from shardwise.run.orders import Order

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

    def __init__(self, config: Config, inputs: Inputs, scorer: Scorer, episodes: EpisodePool, ask: Ask) -> None:
        self._config, self._inputs = config, inputs
        self._scorer, self._episodes, self._ask = scorer, episodes, ask
        self._loop = threads.Loop("sampler")
        self._doubted_passing = False

    def start(self, order: Order) -> list[Future[Group | None]]:
        """A future for each row, which gives None if its group is dropped."""
        begun = self._loop.submit(self._begin(order))

        async def finish(at: int) -> Group | None:
            rows = await asyncio.shield(asyncio.wrap_future(begun))
            return await self._finish(rows[at], order)

        return [self._loop.submit(finish(at)) for at in range(len(order.examples))]

    def start_all(self, order: Order, then: Callable[[list[Group | None]], Result]) -> Future[Result]:
        """One future for all the rows, which gives what `then` makes of their groups."""

        async def finish_all() -> Result:
            groups = await _all_of(self.start(order))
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

    def _has_agent(self, order: Order) -> bool:
        return bool(order.function or self._config.agent.named)

    async def _begin(self, order: Order) -> list[_Begun]:
        slots = range(order.first_slot, order.first_slot + len(order.examples))
        run_seed = self._config.run.seed
        seeds = [[sample_seed(run_seed, order.step, slot, place) for place in range(order.n)] for slot in slots]
        if not self._has_agent(order):
            return self._begin_replies(order, seeds)
        begun = []
        for example, of_row in zip(order.examples, seeds, strict=True):
            episodes = [
                self._episodes.submit(example, seed, order.sampling, self._ask, order.function) for seed in of_row
            ]
            begun.append(_Begun(example, episodes=episodes))
        return begun

    def _begin_replies(self, order: Order, seeds: list[list[int]]) -> list[_Begun]:
        """They are asked for together, so that the engine's batches, and their rounding, do not depend on the clock."""
        rows, requests = [], []
        prompts = self._inputs.prompts(order.examples, order.sampling)
        for example, prompt, of_row in zip(order.examples, prompts, seeds, strict=True):
            span = Span(None, 0, as_ids(prompt.tokens), images=prompt.images)
            rows.append(_Begun(example, prompt.text, span))
            requests += [Request(span.tokens, seed, order.sampling, span.images) for seed in of_row]
        replies = self._ask(requests, None)
        return [row._replace(replies=replies[at * order.n : (at + 1) * order.n]) for at, row in enumerate(rows)]

    async def _finish(self, row: _Begun, order: Order) -> Group | None:
        try:
            if row.prompt:
                trajectories = [self._single_turn(row, row.prompt, reply) for reply in await _all_of(row.replies)]
            else:
                trajectories = await _all_of(row.episodes)
            sampled_at = time.perf_counter()
            scores = await self._score(row.example, trajectories, order)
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

    async def _score(self, example: Example, trajectories: list[Trajectory], order: Order) -> list[Score]:
        """An episode's own reward, or else what the config's reward gives its last reply."""
        given: list[Score] = []
        if unscored := [each for each in trajectories if each.reward is None]:
            check_answers(self._config, [example])
            moment = Moment(order.finished, self._inputs.steps, self._inputs.epoch_length / self._inputs.rows_a_step)
            calls = self._scorer.submit(
                example,
                [each.completion for each in unscored],
                [each.last_reply for each in unscored],
                moment,
                [each.messages for each in unscored],
                [each.state for each in unscored] if self._has_agent(order) else None,
            )
            for scores in await _all_of(calls):
                given += scores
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
        passing = self._config.val.passing
        if not self._doubted_passing and (part := _held_back_part(groups, passing)):
            self._doubted_passing = True
            log.warning(
                "no validation sample reaches val.passing=%g, so pass@k is 0, though the reward's part %r does. "
                "If other parts hold right answers below it, lower val.passing",
                passing,
                part,
            )
        return groups


async def _all_of(futures: Sequence[Future[Result]]) -> list[Result]:
    """Their results. After an error in one, or a cancellation, the others are cancelled."""
    try:
        return await asyncio.gather(*map(asyncio.wrap_future, futures))
    finally:
        for future in futures:
            future.cancel()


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
