"""The config's schema. Parsing, `--help` and the reference page all come from it."""

from typing import Annotated, Literal

from shardwise.base.settings import Count, CountOrZero, Positive, Section, Size, Text, doc
from shardwise.base.sizes import DEFAULT_BUDGET
from shardwise.rl.algorithms.settings import AlgorithmSettings
from shardwise.rl.data.settings import DataSettings, RolloutSettings, ValidationSettings
from shardwise.rl.generator.settings import GeneratorSettings
from shardwise.rl.model.settings import LoraSettings, ModelSettings
from shardwise.rl.rewards.settings import ScoringSettings
from shardwise.rl.trainer.settings import OptimSettings, TrainerSettings


class RunSettings(Section, frozen=True):
    dir: Annotated[Text, doc("output folder; a run that finds checkpoints there resumes")] = "runs/default"
    steps: Annotated[Count, doc("steps in all")] = 100
    epochs: Annotated[Count | None, doc("in place of `run.steps`: as many as take each prompt this often")] = None
    seed: Annotated[CountOrZero, doc("decides the order of the prompts and every sample")] = 0
    deterministic: Annotated[
        bool, doc("on an accelerator, take only kernels whose results repeat bit for bit, which is slower")
    ] = False
    dry: Annotated[bool, doc("check config and data, print each row as JSON, and load no weights")] = False
    memory_snapshot: Annotated[bool, doc("after the first step, say what holds each worker's memory")] = False
    trackers: Annotated[list[Literal["tensorboard", "wandb"]], doc("where else the metrics go")] = []  # noqa: RUF012
    project: Annotated[Text, doc("the project in Weights & Biases")] = "shardwise"
    name: Annotated[Text | None, doc("the run's name there; by default its folder's")] = None


class SyncSettings(Section, frozen=True):
    mode: Annotated[Literal["staged", "direct"], doc("copy the shards at each push, or read them in place")] = "staged"
    slots: Annotated[
        Literal["auto", "device", "host"],
        doc("where staged copies rest; `auto` takes the accelerator if the run has one host and they fit"),
    ] = "auto"
    transport: Annotated[
        Literal["auto", "shm", "tcp", "nixl"], doc("how weights travel; `auto` takes the fastest that works")
    ] = "auto"
    budget: Annotated[Size, doc("limit on a rank's buffers for loading, syncing and checkpoints")] = DEFAULT_BUDGET


class CheckpointSettings(Section, frozen=True):
    every: Annotated[CountOrZero, doc("steps between checkpoints, or 0; the last step is always saved")] = 50
    minutes: Annotated[Positive | None, doc("also save when this long has passed since the last checkpoint")] = None
    keep: Annotated[Count, doc("how many of the newest to keep")] = 3
    keep_best: Annotated[bool, doc("also save and keep the step with the best validation reward")] = True
    background: Annotated[bool, doc("go on training after one copy of the state to host memory")] = False


class LaunchSettings(Section, frozen=True):
    backend: Annotated[Literal["local", "ray"], doc("what starts the workers")] = "local"
    address: Annotated[
        Text | None, doc("of a Ray cluster, or `auto`; by default `$RAY_ADDRESS`, else one is started on this host")
    ] = None
    nodes: Annotated[Count | None, doc("wait until the Ray cluster has this many nodes")] = None
    accelerators: Annotated[
        CountOrZero | None,
        doc("of each Ray node, so that they are asked for before any has joined; by default what the nodes have"),
    ] = None
    oversubscribe: Annotated[
        bool, doc("let several ranks share one accelerator if there are too few; slow, and meant for testing")
    ] = False
    colocate: Annotated[
        bool | None,
        doc("whether trainer and generator take turns on the same devices; by default if there are too few"),
    ] = None
    park: Annotated[
        bool | None,
        doc("whether each then frees the device for the other; by default unless both fit on an accelerator"),
    ] = None
    timeout: Annotated[Positive, doc("seconds that any one phase may take")] = 3600.0
    silence: Annotated[Positive, doc("seconds without a sign of life after which a worker counts as lost")] = 120.0
    restarts: Annotated[
        CountOrZero, doc("restarts of the trainer in all, and replacements of generator replicas in one step")
    ] = 3


class Config(Section, frozen=True):
    model: ModelSettings
    data: DataSettings
    reward: Annotated[
        Text, doc("`exact_match`, `contains`, `last_number`, `math_verify`, `verl`, or `file.py:function`")
    ] = "exact_match"
    scoring: ScoringSettings = ScoringSettings()
    run: RunSettings = RunSettings()
    rollout: RolloutSettings = RolloutSettings()
    val: ValidationSettings = ValidationSettings()
    algorithm: AlgorithmSettings = AlgorithmSettings()
    lora: LoraSettings = LoraSettings()
    optim: OptimSettings = OptimSettings()
    trainer: TrainerSettings = TrainerSettings()
    generator: GeneratorSettings = GeneratorSettings()
    sync: SyncSettings = SyncSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    launch: LaunchSettings = LaunchSettings()
