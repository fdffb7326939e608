"""What the driver and a trainer rank exchange."""

import msgspec

from shardwise.rl.settings import AlgorithmSettings
from shardwise.trainer.settings import OptimSettings, TrainerSettings


class TrainerSetup(msgspec.Struct, frozen=True):
    model_folder: str
    dtype: str
    trainer: TrainerSettings
    optim: OptimSettings
    algorithm: AlgorithmSettings
    offload_folder: str
    budget: int
    rank: int
    device: int
    timeout: float


class StepResult(msgspec.Struct, frozen=True):
    """The same on every rank."""

    metrics: dict[str, float]
    skipped_updates: int  # because their gradient was not finite
