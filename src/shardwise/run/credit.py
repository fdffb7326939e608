"""From a step's scored episodes to their advantages, with what the reference, the critic and the teacher say."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from msgspec.structs import replace

from shardwise.config.sections import Config
from shardwise.errors import RunError
from shardwise.rl.algorithms.advantages import Estimator
from shardwise.rl.algorithms.losses import kl_to_reference
from shardwise.rl.algorithms.returns import gae, whitened
from shardwise.rl.algorithms.settings import KLEstimator
from shardwise.rl.records.arrays import Reals, as_reals
from shardwise.rl.records.datum import Datum
from shardwise.rl.records.per_token import from_columns, sampled_logprobs
from shardwise.rl.records.trajectory import Trajectory
from shardwise.rl.trainer.roles import CRITIC, POLICY, REFERENCE, TEACHER
from shardwise.run.groups import Group, advantages_of
from shardwise.run.update import Advantages, ByToken, Verbs

Item = TypeVar("Item")


class Credit(NamedTuple):
    """By group and trajectory. An array has an entry for each sampled token; without a critic there are no values."""

    advantages: Advantages
    values: ByToken = ()
    returns: ByToken = ()
    metrics: dict[str, float] = {}  # noqa: RUF012


def consults_models(config: Config) -> bool:
    """Whether advantages take a pass on the trainer."""
    return bool(config.teacher.path or config.algorithm.kl_reward or config.algorithm.advantage == "gae")


def assign_credit(verbs: Verbs, groups: list[Group], estimator: Estimator, config: Config) -> Credit:
    """The rewards, less any KL penalty, give the advantages. A teacher then adds to each token's."""
    algorithm, trajectories = config.algorithm, [each for group in groups for each in group.trajectories]
    metrics: dict[str, float] = {}
    penalties: list[Reals] = []
    if algorithm.kl_reward:
        kls = _kl_to(verbs, REFERENCE, trajectories, algorithm.kl_reward_estimator)
        metrics["kl_reward"] = _mean_of_tokens(kls)
        penalties = [algorithm.kl_reward * each for each in kls]

    advantages: Sequence[float | Reals]
    values: list[Reals] = []
    returns: list[Reals] = []
    if algorithm.advantage == "gae":
        values = _ask(verbs, CRITIC, trajectories, [each.data() for each in trajectories])
        advantages, returns = _by_token(trajectories, penalties, values, algorithm.gamma, algorithm.lam)
        metrics |= _critics_figures(values, returns)
    elif algorithm.advantage == "reinforce++" and (penalties or algorithm.gamma < 1):
        no_values = [np.zeros(each.length, np.float32) for each in trajectories]
        advantages, _ = _by_token(trajectories, penalties, no_values, algorithm.gamma, lam=1.0)
    else:
        scored = _penalised(groups, penalties) if penalties else groups
        advantages = [each for row in advantages_of(scored, estimator) for each in row]

    if config.teacher.path:
        kls, limit = _kl_to(verbs, TEACHER, trajectories, "k1"), config.teacher.clip or np.inf
        metrics["teacher/kl"] = _mean_of_tokens(kls)
        pairs = zip(advantages, kls, strict=True)
        advantages = [as_reals(own - config.teacher.coef * kl.clip(-limit, limit)) for own, kl in pairs]
    return Credit(_grouped(advantages, groups), _grouped(values, groups), _grouped(returns, groups), metrics)


def teachers_figures(verbs: Verbs, groups: list[Group]) -> dict[str, float]:
    """For validation, which samples by settings of its own. So the policy is asked too, and no token is cut off."""
    trajectories = [each for group in groups for each in group.trajectories]
    data = [[datum.with_choices(()) for datum in each.data()] for each in trajectories]
    own, teachers = (_mean_of_tokens(_ask(verbs, model, trajectories, data)) for model in (POLICY, TEACHER))
    return {"teacher/kl": own - teachers}


def _penalised(groups: list[Group], penalties: list[Reals]) -> list[Group]:
    """Copies whose rewards have lost their tokens' penalties. Records and metrics keep the rewards as they were."""
    copies = []
    for group, own in zip(groups, _grouped(penalties, groups), strict=True):
        rewards = [reward - float(each.sum(dtype=np.float64)) for reward, each in zip(group.rewards, own, strict=True)]
        trajectories = [replace(each, reward=reward) for each, reward in zip(group.trajectories, rewards, strict=True)]
        copies.append(group._replace(trajectories=trajectories))
    return copies


def _by_token(
    trajectories: list[Trajectory], penalties: list[Reals], values: list[Reals], gamma: float, lam: float
) -> tuple[list[Reals], list[Reals]]:
    """Whitened advantages, and returns. An episode's reward comes with its last sampled token."""
    advantages, returns = [], []
    for index, trajectory in enumerate(trajectories):
        rewards = -penalties[index] if penalties else np.zeros(trajectory.length, np.float32)
        rewards[-1:] += trajectory.reward or 0.0
        own_advantages, own_returns = gae(rewards, values[index], gamma, lam)
        advantages.append(own_advantages)
        returns.append(own_returns)
    return whitened(advantages), returns


def _kl_to(verbs: Verbs, model: str, trajectories: list[Trajectory], estimator: KLEstimator) -> list[Reals]:
    """Each sampled token's estimate of the KL from the distribution that it was drawn from to this model's."""
    theirs = _ask(verbs, model, trajectories, [each.data() for each in trajectories])
    return [
        kl_to_reference(torch.from_numpy(sampled_logprobs(each)), torch.from_numpy(logprobs), estimator).numpy()
        for each, logprobs in zip(trajectories, theirs, strict=True)
    ]


def _ask(verbs: Verbs, model: str, trajectories: list[Trajectory], data: list[list[Datum]]) -> list[Reals]:
    """What a model gives each trajectory's sampled tokens, from one pass over the datums of all."""
    datums = [datum for own in data for datum in own]
    columns = iter(verbs.forward(datums, model) if datums else ())
    found = [from_columns(each, list(islice(columns, len(own)))) for each, own in zip(trajectories, data, strict=True)]
    if not all(np.isfinite(each).all() for each in found):
        raise RunError(f"the {model} gave a number that is not finite")
    return found


def _critics_figures(values: list[Reals], returns: list[Reals]) -> dict[str, float]:
    mean = _mean_of_tokens(returns)
    errors = [target - value for value, target in zip(values, returns, strict=True)]
    bias = _mean_of_tokens(errors)
    figures = {"critic/value": mean - bias}
    if variance := _mean_of_tokens([np.square(each - mean) for each in returns]):
        figures["critic/explained_variance"] = 1 - _mean_of_tokens([np.square(e - bias) for e in errors]) / variance
    return figures


def _mean_of_tokens(arrays: list[Reals]) -> float:
    return sum(float(each.sum(dtype=np.float64)) for each in arrays) / max(1, sum(map(len, arrays)))


def _grouped(items: Sequence[Item], groups: list[Group]) -> list[list[Item]]:
    """From an item for each trajectory, or none at all, a list for each group."""
    rest = iter(items)
    return [list(islice(rest, len(group.trajectories))) for group in groups] if items else []
