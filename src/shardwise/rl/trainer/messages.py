"""What the driver and a trainer rank exchange."""

import msgspec

from shardwise.rl.algorithms.settings import AlgorithmSettings
from shardwise.rl.model.settings import LoraSettings, ModelSettings
from shardwise.rl.trainer.settings import OptimSettings, TrainerSettings
from shardwise.weights.sync.settings import SyncSettings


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
    deterministic: bool = False
    base: str = ""  # the model's hub name or folder, as the config has it
    sync: SyncSettings = SyncSettings()


class DeviceFacts(msgspec.Struct, frozen=True):
    """What a rank knows of its device."""

    kind: str
    name: str
    compute_dtype: str
    free_bytes: int
    reachable: list[int]  # the indices of the devices with which it can share memory


class StepResult(msgspec.Struct, frozen=True):
    """The same on every rank."""

    metrics: dict[str, float]
    skipped_updates: int  # because their gradient was not finite
