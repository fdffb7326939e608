"""A step of the built-in algorithms, written on nothing but the trainer's three verbs."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from shardwise.config.sections import Config
from shardwise.rl.algorithms.settings import VALUE
from shardwise.rl.algorithms.weighting import token_weights
from shardwise.rl.records.arrays import Reals
from shardwise.rl.records.datum import ColumnParts, Datum
from shardwise.rl.records.per_token import as_columns
from shardwise.rl.records.trajectory import Trajectory
from shardwise.rl.trainer.messages import PassResult, StepResult
from shardwise.rl.trainer.roles import CRITIC

Groups = Sequence[Sequence[Trajectory]]
Advantages = Sequence[Sequence[float | Reals]]  # for each trajectory, one number or one for each sampled token
ByToken = Sequence[Sequence[Reals]]


class Verbs(Protocol):
    """What a `Trainer` and a `Session` have in common."""

    def forward(self, data: Sequence[Datum], model: str = ...) -> list[Reals]: ...

    def forward_backward(
        self, data: Sequence[Datum], loss: str = ..., model: str = ..., *, logprobs: bool = ...
    ) -> PassResult: ...

    def optim_step(self, lr: float, model: str = ...) -> StepResult: ...


class UpdateResult(NamedTuple):
    metrics: dict[str, float]
    skipped_updates: int  # because their gradient was not finite


class _MiniBatch(NamedTuple):
    """The data of one optimizer update."""

    data: list[Datum]
    tokens: int  # that were sampled, also in trajectories that are not run


def update_policy(verbs: Verbs, groups: Groups, advantages: Advantages, config: Config, lr: float) -> UpdateResult:
    """Make an update for each of `algorithm.mini_batches`, `algorithm.epochs` times over."""
    algorithm, stride = config.algorithm, config.algorithm.mini_batches
    batches = [
        _mini_batch(verbs, groups[index::stride], advantages[index::stride], config)
        for index in range(min(stride, len(groups)))
    ]
    batches = [batch for batch in batches if batch.tokens]  # an episode need not ask for any reply
    if not batches:
        return UpdateResult({"loss": 0.0, "grad_norm": 0.0, "tokens/trained": 0, "tokens/computed": 0}, 0)
    for batch in batches[1:]:
        _add_column(batch.data, "old_logprobs", verbs.forward(batch.data))

    passes: list[PassResult] = []
    steps: list[StepResult] = []
    for batch in batches * algorithm.epochs:
        # The first update starts from the step's own weights, so its pass gives the old log-probabilities.
        keep = not passes and algorithm.epochs > 1
        result = verbs.forward_backward(batch.data, algorithm.loss, logprobs=keep)
        if result.logprobs is not None:
            _add_column(batch.data, "old_logprobs", result.logprobs)
        passes.append(result)
        steps.append(verbs.optim_step(lr))
    return UpdateResult(_metrics(batches, passes, steps), sum(step.skipped for step in steps))


def update_critic(
    verbs: Verbs, groups: Groups, values: ByToken, returns: ByToken, config: Config, lr: float
) -> UpdateResult:
    """Move its values towards the returns, in the same mini-batches and epochs as the policy's."""
    stride = config.algorithm.mini_batches
    batches = [
        _critics_data(groups[index::stride], values[index::stride], returns[index::stride], config)
        for index in range(min(stride, len(groups)))
    ]
    passes: list[PassResult] = []
    steps: list[StepResult] = []
    for data in [data for data in batches if data] * config.algorithm.epochs:
        passes.append(verbs.forward_backward(data, VALUE, CRITIC))
        steps.append(verbs.optim_step(lr, CRITIC))
    metrics = {
        "critic/loss": _mean([result.loss for result in passes]),
        "critic/clip_fraction": _mean([result.metrics["clip_fraction"] for result in passes]),
        "critic/grad_norm": _mean([step.grad_norm for step in steps]),
        "critic/lr": lr,
    }
    return UpdateResult(metrics, sum(step.skipped for step in steps))


def accumulate_gradient(verbs: Verbs, groups: Groups, advantages: Advantages, config: Config) -> PassResult:
    """Add the gradient of all the groups as one mini-batch, and do not apply it."""
    return verbs.forward_backward(_mini_batch(verbs, groups, advantages, config).data, config.algorithm.loss)


def _mini_batch(verbs: Verbs, groups: Groups, advantages: Advantages, config: Config) -> _MiniBatch:
    """A trajectory that can have no gradient counts in the mean, but is not run."""
    algorithm = config.algorithm
    trajectories = [trajectory for group in groups for trajectory in group]
    values = [advantage for row in advantages for advantage in row]
    lengths, weights = _lengths_and_weights(trajectories, config)

    runs = [
        length > 0 and (bool(np.any(advantage)) or algorithm.needs_flat_samples)
        for length, advantage in zip(lengths, values, strict=True)
    ]
    if not any(runs):  # a group's worth always runs, which keeps the log-probability check alive
        for index in [index for index, length in enumerate(lengths) if length][: len(groups[0])]:
            runs[index] = True
    data = []
    for trajectory, advantage, weight, is_run in zip(trajectories, values, weights, runs, strict=True):
        if is_run:
            data += trajectory.data(advantage, weight=weight)
        elif any(span.images for span in trajectory.spans):
            data += trajectory.data(weight=0.0)  # so the vision tower has a gradient of 0, and not none
    if algorithm.kl_coef and data:
        _add_column(data, "reference_logprobs", verbs.forward(data, model="reference"))
    return _MiniBatch(data, sum(lengths))


def _critics_data(groups: Groups, values: ByToken, returns: ByToken, config: Config) -> list[Datum]:
    trajectories = [trajectory for group in groups for trajectory in group]
    old_values, targets = ([each for row in rows for each in row] for rows in (values, returns))
    lengths, weights = _lengths_and_weights(trajectories, config)
    data = []
    for at, trajectory in enumerate(trajectories):
        if lengths[at]:
            own = trajectory.data(weight=weights[at])
            _add_column(own, "old_values", as_columns(trajectory, old_values[at]))
            _add_column(own, "returns", as_columns(trajectory, targets[at]))
            data += own
    return data


def _lengths_and_weights(trajectories: list[Trajectory], config: Config) -> tuple[list[int], list[float]]:
    """For each trajectory of an update, how many of its tokens count in the loss, and the weight of each."""
    left_out = "length" if config.algorithm.mask_truncated else None
    lengths = [0 if each.stop_reason == left_out else each.length for each in trajectories]
    return lengths, token_weights(config.algorithm.chosen_aggregation, lengths, config.rollout.max_new_tokens)


def _add_column(data: list[Datum], name: str, arrays: Sequence[Reals | ColumnParts]) -> None:
    for datum, array in zip(data, arrays, strict=True):
        datum[name] = array


def _metrics(batches: list[_MiniBatch], passes: list[PassResult], steps: list[StepResult]) -> dict[str, float]:
    """Means over the updates, or over the tokens that were run. Counts of tokens are those of one epoch."""
    clip_fractions = []
    for index, result in enumerate(passes):
        part_run = result.metrics["tokens/trained"] / batches[index % len(batches)].tokens
        clip_fractions.append(result.metrics["clip_fraction"] * part_run)
    metrics = {"loss": _mean([result.loss for result in passes]), "clip_fraction": _mean(clip_fractions)}
    for name in passes[0].metrics:
        if name == "kl" or name.startswith("routing/"):
            metrics[name] = _mean([result.metrics[name] for result in passes])
    tokens_run = max(1, sum(result.metrics["tokens/trained"] for result in passes))
    return metrics | {
        "entropy": sum(result.sums.entropy for result in passes) / tokens_run,
        "logprob_gap": sum(result.sums.logprob_gap for result in passes) / tokens_run,
        "grad_norm": _mean([step.grad_norm for step in steps]),
        "tokens/trained": sum(batch.tokens for batch in batches),
        "tokens/computed": sum(result.metrics["tokens/computed"] for result in passes[: len(batches)]),
    }


def _mean(values: list[float]) -> float:
    return sum(values) / max(1, len(values))
