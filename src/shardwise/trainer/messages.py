"""What the driver and a trainer rank exchange."""

import msgspec

from shardwise.model.settings import LoraSettings, ModelSettings
from shardwise.rl.settings import AlgorithmSettings
from shardwise.trainer.settings import OptimSettings, TrainerSettings


class TrainerSetup(msgspec.Struct, frozen=True):
    model: ModelSettings  # its path is a folder
    trainer: TrainerSettings
    optim: OptimSettings
    algorithm: AlgorithmSettings
    lora: LoraSettings
    offload_folder: str
    budget: int
    seed: int = 0
    rank: int = 0
    device: int = 0
    timeout: float = 60.0


class StepResult(msgspec.Struct, frozen=True):
    """The same on every rank."""

    metrics: dict[str, float]
    skipped_updates: int  # because their gradient was not finite
