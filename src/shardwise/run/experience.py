"""Groups of rollouts with their rewards, and the figures and records that come from them."""

from collections import defaultdict
from math import comb
from statistics import fmean, pstdev
from typing import Any, NamedTuple

import torch

from shardwise.errors import RunError, listed
from shardwise.rl.algorithms.advantages import Estimator
from shardwise.rl.data.examples import Example
from shardwise.rl.records.rollout import Request, Rollout, Sample
from shardwise.rl.rewards.messages import Score


class Group(NamedTuple):
    """The samples of one slot of a step. Two slots with the same prompt are two groups."""

    example: Example
    prompt: str
    request: Request
    rollouts: list[Rollout]
    completions: list[str]
    scores: tuple[Score, ...] = ()  # from the reward function
    rewards: tuple[float, ...] = ()  # after shaping

    def varies_in(self, name: str) -> bool:
        if name in ("reward", "score"):
            return len(set(self.rewards if name == "reward" else (score.total for score in self.scores))) > 1
        if not any(name in score.parts or score.notes.get(name, "") is None for score in self.scores):
            named = listed(["reward", "score", *self.scores[0].parts])
            raise RunError(f"algorithm.filter_by: the reward on {self.example.where} has no {name!r}, only {named}")
        return len({score.parts.get(name) for score in self.scores}) > 1


def with_advantages(groups: list[Group], estimator: Estimator) -> list[list[Sample]]:
    rewards = torch.tensor([group.rewards for group in groups], dtype=torch.float64)
    lengths = torch.tensor([[sum(each.loss_mask) for each in group.rollouts] for group in groups], dtype=torch.float64)
    advantages = estimator(rewards, lengths)
    if getattr(advantages, "shape", None) != rewards.shape or not advantages.isfinite().all():
        raise RunError("algorithm.advantage must return a tensor with a finite number for each reward")
    return [list(map(Sample, group.rollouts, row)) for group, row in zip(groups, advantages.tolist(), strict=True)]


def images_of(groups: list[Group]) -> dict[str, bytes]:
    return {
        key: data for each in groups for key, data in zip(each.rollouts[0].images, each.request.images, strict=True)
    }


def figures(groups: list[Group]) -> dict[str, float]:
    rewards = [reward for group in groups for reward in group.rewards]
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    parts = defaultdict(list)
    for score in (score for group in groups for score in group.scores):
        for name, value in score.parts.items():
            parts[f"reward/parts/{name}"].append(value)
        for name, value in score.logged.items():
            parts[f"reward/logged/{name}"].append(value)
    return {
        "reward/mean": fmean(rewards),
        "reward/std": pstdev(rewards),
        **{name: fmean(values) for name, values in parts.items()},
        "length/mean": fmean(len(rollout.response) for rollout in rollouts),
        "length/truncated": fmean(rollout.stop_reason == "length" for rollout in rollouts),
        "tokens/generated": sum(len(rollout.response) for rollout in rollouts),
    }


def figures_by_source(groups: list[Group], passing: float) -> dict[str, float]:
    """pass@k is the chance that k of a prompt's n samples include a pass, for n and each power of two below it."""
    by_source = defaultdict(list)
    for group in groups:
        by_source[group.example.source].append(group.rewards)
    n, found = len(groups[0].rewards), {}
    for source, rewards in by_source.items():
        found[f"{source}/mean@{n}"] = fmean(map(fmean, rewards))
        failed = [sum(reward < passing for reward in each) for each in rewards]
        for k in sorted({n, *(2**power for power in range(n.bit_length()))}):
            found[f"{source}/pass@{k}"] = fmean(1 - comb(count, k) / comb(n, k) for count in failed)
    return found


def held_back_part(groups: list[Group], passing: float) -> str | None:
    """If no sample passes, a part of the reward that by itself would have."""
    scores = [score for group in groups for score in group.scores]
    if any(score.total >= passing for score in scores):
        return None
    return next((name for score in scores for name, value in score.parts.items() if value == passing), None)


def records(groups: list[Group]) -> list[dict[str, Any]]:
    return [
        {
            "group": index,
            "prompt": group.prompt,
            "answer": group.example.answer,
            "completion": completion,
            "reward": reward,
            **({"parts": {**score.parts, **score.notes}} if score.parts or score.notes else {}),
            "stop_reason": rollout.stop_reason,
            "version": rollout.version,
            "tokens": rollout.response,
        }
        for index, group in enumerate(groups)
        for rollout, completion, score, reward in zip(
            group.rollouts, group.completions, group.scores, group.rewards, strict=True
        )
    ]
