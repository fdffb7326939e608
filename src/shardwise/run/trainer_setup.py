"""Start a trainer from the config."""

from pathlib import Path

import torch
from msgspec.structs import replace

from shardwise.base import portable
from shardwise.base.plugins import passed_from_python
from shardwise.base.sizes import parse_budget
from shardwise.config.sections import Config
from shardwise.rl.algorithms.distribution import MODELS_OWN, Distribution
from shardwise.rl.algorithms.settings import SFT
from shardwise.rl.model import routing
from shardwise.rl.model.build import on_meta
from shardwise.rl.records.requests import Sampling
from shardwise.rl.trainer.messages import TrainerSetup
from shardwise.rl.trainer.ranks import Trainer
from shardwise.rl.trainer.roles import CRITIC, TEACHER
from shardwise.rl.workers.placement import Placement
from shardwise.rl.workers.workers import Workers
from shardwise.run import companions


def start_trainer(
    workers: Workers, config: Config, model_folder: Path, placement: Placement, sampling: Sampling
) -> Trainer:
    """Start its ranks. `sampling` says which distribution the policy's log-probabilities are of."""
    algorithm = config.algorithm
    if algorithm.importance is None and config.rollout.ahead:
        algorithm = replace(algorithm, importance="token")
    distribution = Distribution(sampling.temperature, sampling.vocabulary, sampling.banned)
    if algorithm.loss == SFT:  # nothing is sampled, and validation is to measure what training does
        distribution = MODELS_OWN
    folders = companions.locate(config, weights=True)
    if config.trainer.backend != "fsdp":  # which the critic stays on
        folders.setdefault(CRITIC, model_folder)
    others = {role: companions.laid_out(folder, config.trainer) for role, folder in folders.items()}
    passed_loss = passed_from_python.get(algorithm.loss)
    setup = TrainerSetup(
        model=replace(config.model, path=str(model_folder)),
        trainer=config.trainer,
        optim=config.optim,
        algorithm=algorithm,
        lora=config.lora,
        distribution=distribution,
        offload_folder=config.trainer.offload.dir or config.run.dir,
        budget=parse_budget(config.sync.budget),
        seed=config.run.seed,
        timeout=config.launch.timeout,
        deterministic=config.run.deterministic,
        base=config.model.path,
        sync=config.sync,
        routing=routing.examine(on_meta(model_folder, torch.bfloat16)) if config.trainer.replay_routing else None,
        passed_loss=portable.describe("loss", passed_loss) if passed_loss else None,
        teacher=others.get(TEACHER),
        critic=others.get(CRITIC),
        reward_model=companions.reward_model(config),
    )
    return Trainer(workers, setup, placement, beside_generator=bool(config.rollout.ahead))
