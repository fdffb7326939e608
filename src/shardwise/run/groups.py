"""The scored episodes of one row, and their advantages."""

from typing import NamedTuple

import torch

from shardwise.errors import RunError, listed
from shardwise.rl.algorithms.advantages import Estimator
from shardwise.rl.data.examples import Example
from shardwise.rl.records.trajectory import Trajectory
from shardwise.rl.rewards.messages import Score


class Group(NamedTuple):
    """The samples of one slot of a step. Two slots with the same prompt are two groups."""

    example: Example
    prompt: str  # what the model read first
    trajectories: list[Trajectory]
    scores: list[Score]  # as they were given; a trajectory's reward is shaped too
    sampled_at: float = 0.0  # by `time.perf_counter`, as is the next
    scored_at: float = 0.0

    @property
    def rewards(self) -> list[float]:
        return [trajectory.reward or 0.0 for trajectory in self.trajectories]

    def varies_in(self, name: str) -> bool:
        """Whether its samples differ in `reward`, in `score`, or in the part of that name."""
        if name == "reward":
            return len(set(self.rewards)) > 1
        if name == "score":
            return len({score.total for score in self.scores}) > 1
        if not any(name in score.parts or score.notes.get(name, "") is None for score in self.scores):
            named = listed(["reward", "score", *self.scores[0].parts])
            raise RunError(f"algorithm.filter_by: the reward on {self.example.where} has no {name!r}, only {named}")
        return len({score.parts.get(name) for score in self.scores}) > 1


def advantages_of(groups: list[Group], estimator: Estimator) -> list[list[float]]:
    """One for each trajectory, however often it forks."""
    rewards = torch.tensor([group.rewards for group in groups], dtype=torch.float64)
    lengths = torch.tensor([[each.length for each in group.trajectories] for group in groups], dtype=torch.float64)
    advantages = estimator(rewards, lengths)
    if getattr(advantages, "shape", None) != rewards.shape or not advantages.isfinite().all():
        raise RunError("algorithm.advantage must return a tensor with a finite number for each reward")
    return advantages.tolist()
