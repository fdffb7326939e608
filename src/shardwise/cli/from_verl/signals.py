"""verl's critic, teacher, reward model and KL in the reward, under our keys."""

import logging
from typing import Any

from shardwise.cli.from_verl.arguments import Arguments
from shardwise.cli.from_verl.keys import ACTOR, KL_ESTIMATORS
from shardwise.errors import InputError

_LOSS = "distillation.distillation_loss"
_TEACHER = "distillation.teacher_models.teacher_model"
# Our critic shares these with the policy. Each has the name of the actor's, and the default of both.
_SHARED_WITH_THE_ACTOR = {
    "optim.weight_decay": 0.01,
    "optim.betas": [0.9, 0.999],
    "optim.clip_grad": 1.0,
    "optim.lr_warmup_steps": -1,
    "optim.lr_warmup_steps_ratio": 0.0,
    "optim.lr_scheduler_type": "constant",
    "optim.lr_decay_style": "constant",
    "grad_clip": 1.0,
}
_FOLLOWING_THE_ACTOR = {"ppo_mini_batch_size": 256, "ppo_epochs": 1, "loss_agg_mode": "token-mean"}

log = logging.getLogger(__name__)


def translate_signals(given: Arguments, advantage: str | None) -> dict[str, Any]:
    """`advantage` is ours. A reward named here takes the place of the job's function."""
    values = {"algorithm.gamma": given.get("algorithm.gamma", kind=float)}
    values |= _kl_in_the_reward(given) | _reward_model(given) | _teacher(given)
    has_critic = advantage == "gae"
    if given.get("critic.enable", default=has_critic) != has_critic:
        raise InputError("critic.enable is refused: there is a critic just when algorithm.adv_estimator is gae")
    if has_critic:
        values |= _critic(given)
    elif given.get("trainer.critic_warmup", default=0) > 1:
        raise InputError("trainer.critic_warmup is refused: only algorithm.adv_estimator=gae has a critic")
    return values


def _critic(given: Arguments) -> dict[str, Any]:
    for name, default in (_SHARED_WITH_THE_ACTOR | _FOLLOWING_THE_ACTOR).items():
        key, of_actor = f"critic.{name}", given.get(f"{ACTOR}.{name}", default=default)
        of_critic = given.get(key, kind=type(default))
        if of_critic not in (None, of_actor):
            raise InputError(f"{key}={of_critic} is refused: the critic shares the actor's, which is {of_actor}")
        if of_critic is None and name in _SHARED_WITH_THE_ACTOR and of_actor != default:
            log.warning("the critic shares %s.%s=%s, where verl's would have %s", ACTOR, name, of_actor, default)
    return {
        "critic.path": given.get("critic.model.path", kind=str),
        "critic.lr": given.get("critic.optim.lr", default=1e-5),
        "critic.warmup": max(0, given.get("trainer.critic_warmup", default=0) - 1),  # verl's actor starts at that step
        "algorithm.lam": given.get("algorithm.lam", default=1.0),
        "algorithm.value_clip": given.get("critic.cliprange_value", default=0.5),
    }


def _kl_in_the_reward(given: Arguments) -> dict[str, Any]:
    if not given.get("algorithm.use_kl_in_reward", default=False):
        return {}
    given.choice("algorithm.kl_ctrl.type", "fixed", {"fixed": None})
    return {
        "algorithm.kl_reward": given.get("algorithm.kl_ctrl.kl_coef", default=0.001),
        "algorithm.kl_reward_estimator": given.choice("algorithm.kl_penalty", "kl", KL_ESTIMATORS),
    }


def _reward_model(given: Arguments) -> dict[str, Any]:
    if not given.get("reward.reward_model.enable", "reward_model.enable", default=False):
        return {}
    if given.get("reward.custom_reward_function.path", "custom_reward_function.path"):
        raise InputError(
            "a reward function that calls verl's own server of the reward model is refused; "
            "serve the model, and pass shardwise.reward=judge with shardwise.judge.url"
        )
    if not (path := given.get("reward.reward_model.model_path", "reward_model.model.path", kind=str)):
        raise InputError("reward.reward_model.model_path must be set")
    return {"reward": f"model:{path}"}


def _teacher(given: Arguments) -> dict[str, Any]:
    if not given.get("distillation.enabled", default=False):
        return {}
    for key in given.values:
        if key.startswith("distillation.teacher_models.") and not key.startswith(f"{_TEACHER}."):
            raise InputError(f"{key} is refused: a run has one teacher, {_TEACHER}")
    if not (path := given.get(f"{_TEACHER}.model_path", kind=str)):
        raise InputError(f"{_TEACHER}.model_path must be set")
    mode, as_advantage = (
        given.get(f"{_LOSS}.loss_mode", default="k3"),
        given.get(f"{_LOSS}.use_policy_gradient", default=False),
    )
    if mode not in ("k1", "kl") or not as_advantage:
        raise InputError(
            f"{_LOSS}.loss_mode={mode} with use_policy_gradient={as_advantage} is refused; "
            "shardwise has k1 with use_policy_gradient=True"
        )
    values = {"teacher.path": path, "teacher.clip": given.get(f"{_LOSS}.loss_max_clamp", kind=float)}
    coefficient = given.get(f"{_LOSS}.distillation_loss_coef", default=1.0)
    if given.get(f"{_LOSS}.use_task_rewards", default=True):
        return values | {"teacher.coef": coefficient}
    return values | {"reward": "none", "scoring.kwargs": None}
