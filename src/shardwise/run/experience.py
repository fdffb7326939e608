"""Groups of rollouts with their rewards, and the figures and records that come from them."""

from statistics import fmean, pstdev
from typing import Any, NamedTuple

import torch

from shardwise.data.examples import Example
from shardwise.data.rollout import Rollout, Sample
from shardwise.rl.advantages import group_advantages
from shardwise.run.inputs import Inputs


class Group(NamedTuple):
    """The samples of one slot of a step. Two slots with the same prompt are two groups."""

    example: Example
    rollouts: list[Rollout]
    rewards: tuple[float, ...] = ()


def with_advantages(groups: list[Group]) -> list[list[Sample]]:
    advantages = group_advantages(torch.tensor([group.rewards for group in groups], dtype=torch.float64)).tolist()
    return [list(map(Sample, group.rollouts, row)) for group, row in zip(groups, advantages, strict=True)]


def figures(groups: list[Group]) -> dict[str, float]:
    rewards = [reward for group in groups for reward in group.rewards]
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    return {
        "reward/mean": fmean(rewards),
        "reward/std": pstdev(rewards),
        "length/mean": fmean(len(rollout.response) for rollout in rollouts),
        "length/truncated": fmean(rollout.stop_reason == "length" for rollout in rollouts),
        "tokens/generated": sum(len(rollout.response) for rollout in rollouts),
    }


def records(groups: list[Group], inputs: Inputs) -> list[dict[str, Any]]:
    return [
        {
            "group": index,
            "prompt": inputs.renderer.text(group.example),
            "answer": group.example.answer,
            "completion": inputs.completion(rollout),
            "reward": reward,
            "stop_reason": rollout.stop_reason,
            "version": rollout.version,
            "tokens": rollout.response,
        }
        for index, group in enumerate(groups)
        for rollout, reward in zip(group.rollouts, group.rewards, strict=True)
    ]
