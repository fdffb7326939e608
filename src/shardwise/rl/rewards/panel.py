"""All the rewards of one source, each asked in its own way, and their weighted sum."""

import math
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from shardwise.base import threads
from shardwise.rl.data.examples import Example
from shardwise.rl.records import results
from shardwise.rl.records.trajectory import Trajectory
from shardwise.rl.rewards.messages import Moment, Score
from shardwise.rl.rewards.scorer import RewardFailedError, Scorer
from shardwise.rl.rewards.settings import JUDGE, MODEL_PREFIX, JudgeSettings, ScoringSettings, is_function
from shardwise.rl.rewards.tray import Tokenised

if TYPE_CHECKING:  # most runs have neither, and need not import what they do
    from shardwise.rl.rewards.judge import JudgeReward
    from shardwise.rl.rewards.model import RewardModel

PutOnTray = Callable[[Path, Sequence[Tokenised]], Future[list[float]]]


class PendingScores(NamedTuple):
    """The scores of one group, under way."""

    where: str
    of_functions: Sequence[Future[list[Score]]]
    of_judge: Sequence[Future[Score]]
    of_models: Sequence[Future[list[float]]]


class Panel:
    """Functions run in reward workers, the judge on its server, and reward models on the trainer's ranks.

    Args:
        timeout: seconds for a worker's start.
        columns: those of any row.
        weights: whether a reward model's weights are needed.
    """

    def __init__(
        self,
        rewards: Sequence[str],
        scoring: ScoringSettings,
        judge: JudgeSettings,
        timeout: float,
        columns: Collection[str] | None,
        *,
        weights: bool = True,
    ) -> None:
        self._is_list = len(rewards) > 1 or bool(scoring.weights)
        self._weights = dict(zip(rewards, scoring.weights or [1.0] * len(rewards), strict=False))
        self.models: dict[str, RewardModel] = {}
        self.judge: JudgeReward | None = None
        self._scorer: Scorer | None = None
        with ExitStack() as stack:
            if functions := list(filter(is_function, rewards)):
                has_company = len(functions) < len(rewards)
                if has_company:
                    scoring = replace(scoring, weights=[self._weights[each] for each in functions])
                scorer = Scorer(functions, scoring, timeout, columns, has_company=has_company)
                self._scorer = stack.enter_context(closing(scorer))
            if JUDGE in rewards:
                from shardwise.rl.rewards import judge as judging

                self.judge = stack.enter_context(closing(judging.JudgeReward(judge, scoring)))
            for name in (each for each in rewards if each.startswith(MODEL_PREFIX)):
                from shardwise.rl.rewards import model

                self.models[name] = model.RewardModel(name, weights=weights)
            self._resources = stack.pop_all()

    def ask(
        self, example: Example, trajectories: Sequence[Trajectory], moment: Moment, put: PutOnTray, *, of_agent: bool
    ) -> PendingScores:
        """Start to score a group. Nothing has been started if this raises for a conversation."""
        sequences = {
            model: [model.tokenise(each.messages, example.where) for each in trajectories]
            for model in self.models.values()
        }
        of_functions: Sequence[Future[list[Score]]] = ()
        if self._scorer:
            of_functions = self._scorer.submit(
                example,
                [each.completion for each in trajectories],
                [each.last_reply for each in trajectories],
                moment,
                [each.messages for each in trajectories],
                [each.state for each in trajectories] if of_agent else None,
            )
        judge = self.judge
        of_judge = [judge.submit(example, each.completion, each.messages) for each in trajectories] if judge else []
        return PendingScores(
            example.where, of_functions, of_judge, [put(model.folder, own) for model, own in sequences.items()]
        )

    async def scores(self, asked: PendingScores) -> list[Score]:
        """One for each sample. If any reward fails, the others are cancelled."""
        futures: list[Future[Any]] = [*asked.of_functions, *asked.of_judge, *asked.of_models]
        await threads.all_of(futures)
        of_functions = [score for call in asked.of_functions for score in call.result()]
        others = {JUDGE: [each.result() for each in asked.of_judge]} if self.judge else {}
        for name, logits in zip(self.models, asked.of_models, strict=True):
            if not all(map(math.isfinite, logits.result())):
                raise RewardFailedError.after(1, name, asked.where, "its logit is not finite")
            others[name] = [Score(logit) for logit in logits.result()]
        if not others:
            return of_functions
        samples = [dict(zip(others, scores, strict=True)) for scores in zip(*others.values(), strict=True)]
        return [self._added(of_functions[at] if of_functions else Score(0.0), each) for at, each in enumerate(samples)]

    def close(self) -> None:
        self._resources.close()

    def _added(self, total: Score, others: dict[str, Score]) -> Score:
        """The functions' score, which has its weights already, with those of the judge and the models."""
        for reward, own in others.items():
            name = results.free_name(reward.partition(":")[0], total.parts.keys() | total.notes.keys())
            total = results.with_part(total, name, own, self._weights[reward])
        return total if self._is_list else replace(total, parts={})
