"""How a config would lay its models out over the trainer's and the generator's ranks."""

from pathlib import Path
from typing import NamedTuple

import torch

from shardwise.config.sections import Config
from shardwise.errors import InputError
from shardwise.rl.trainer.roles import REWARD, plain_layout
from shardwise.run import companions
from shardwise.run.footprint.generator_layout import GeneratorLayout
from shardwise.run.footprint.outline import Outline, outline_others, outline_policy
from shardwise.run.footprint.trainer_layouts import FsdpLayout, MegatronLayout, TrainerLayout


class Outlines(NamedTuple):
    """Building these takes the time, and they serve for any layout."""

    policy: Outline
    others: list[tuple[str, Outline]]  # with their roles
    dtype: torch.dtype

    @staticmethod
    def of(folder: Path, config: Config, dtype: torch.dtype) -> "Outlines":
        return Outlines(outline_policy(folder, config, dtype), outline_others(folder, config, dtype), dtype)


class Layouts:
    def __init__(self, outlines: Outlines, config: Config) -> None:
        """Raises an `InputError` if the policy cannot be laid out so."""
        self.policy, self.dtype, self.config = outlines.policy, outlines.dtype, config
        self.trainer = lay_out_policy(outlines.policy, config)
        self.generator = GeneratorLayout(outlines.policy, config.generator)
        self.others = []
        for role, outline in outlines.others:
            settings = plain_layout(config.trainer)
            if role != REWARD:
                settings = companions.widest_layout(outline.model, config.trainer)
            self.others.append((role, outline, FsdpLayout(outline, settings)))


def lay_out_policy(policy: Outline, config: Config) -> TrainerLayout:
    """Raises an `InputError` if the trainer's settings do not suit the model."""
    if config.trainer.backend == "megatron":
        return MegatronLayout(policy, config.trainer, config.model.context)
    layout = FsdpLayout(policy, config.trainer)
    if config.trainer.ep > 1 and not layout.splits_experts:
        raise InputError(f"trainer.ep: this {policy.model.config.model_type} model has no stacked experts to split")
    return layout
