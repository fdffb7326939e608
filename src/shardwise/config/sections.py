"""The config's schema. Parsing, `--help` and the reference page all come from it."""

from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from shardwise.base.settings import Count, CountOrZero, Positive, Section, Text, doc
from shardwise.rl.agents.settings import AgentSettings
from shardwise.rl.algorithms.settings import AlgorithmSettings
from shardwise.rl.data.settings import DataSettings, RolloutSettings, SftSettings, ValidationSettings
from shardwise.rl.generator.settings import GeneratorSettings
from shardwise.rl.model.settings import LoraSettings, ModelSettings
from shardwise.rl.rewards.settings import JudgeSettings, ScoringSettings, is_function
from shardwise.rl.trainer.settings import CriticSettings, OptimSettings, TeacherSettings, TrainerSettings
from shardwise.rl.workers.settings import LaunchSettings
from shardwise.weights.sync.settings import SyncSettings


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


class CheckpointSettings(Section, frozen=True):
    every: Annotated[CountOrZero, doc("steps between checkpoints, or 0; the last step is always saved")] = 50
    minutes: Annotated[Positive | None, doc("also save when this long has passed since the last checkpoint")] = None
    keep: Annotated[Count, doc("how many of the newest to keep")] = 3
    keep_best: Annotated[bool, doc("also save and keep the step with the best validation reward")] = True
    background: Annotated[bool, doc("go on training after one copy of the state to host memory")] = False
    url: Annotated[
        Text | None, doc("object storage for the checkpoints and the run folder; an empty `run.dir` resumes from it")
    ] = None


class Config(Section, frozen=True):
    model: ModelSettings
    data: DataSettings = DataSettings()
    reward: Annotated[
        Annotated[list[Text], Meta(min_length=1)] | Text,
        doc(
            "`exact_match`, `contains`, `last_number`, `math_verify`, `verl`, `none`, `judge`, `model:PATH` or "
            "`file.py:function`; those of a list add up"
        ),
    ] = "exact_match"
    scoring: ScoringSettings = ScoringSettings()
    judge: JudgeSettings = JudgeSettings()
    sources: Annotated[
        dict[str, dict[str, Any]],
        doc("data to mix, by name: each with a `weight`, its `data.train`, and its own reward or agent"),
    ] = {}  # noqa: RUF012
    run: RunSettings = RunSettings()
    rollout: RolloutSettings = RolloutSettings()
    agent: AgentSettings = AgentSettings()
    sft: SftSettings = SftSettings()
    val: ValidationSettings = ValidationSettings()
    algorithm: AlgorithmSettings = AlgorithmSettings()
    teacher: TeacherSettings = TeacherSettings()
    critic: CriticSettings = CriticSettings()
    lora: LoraSettings = LoraSettings()
    optim: OptimSettings = OptimSettings()
    trainer: TrainerSettings = TrainerSettings()
    generator: GeneratorSettings = GeneratorSettings()
    sync: SyncSettings = SyncSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    launch: LaunchSettings = LaunchSettings()

    @property
    def rewards(self) -> list[str]:
        return [self.reward] if isinstance(self.reward, str) else self.reward

    @property
    def has_critic(self) -> bool:
        """Whether one is loaded from the start. A `Session` also loads one when it is first used."""
        return self.algorithm.advantage == "gae" or self.critic.path is not None

    @property
    def critic_optim(self) -> OptimSettings:
        return replace(self.optim, lr=self.critic.lr)

    @property
    def functions(self) -> dict[str, list[str]]:
        """By key, whatever may name code of the user's own: as `file.py:name`, or as `<name>` if it was passed."""
        algorithm = {"algorithm.advantage": [self.algorithm.advantage], "algorithm.loss": [self.algorithm.loss]}
        return {"reward": list(filter(is_function, self.rewards)), **algorithm, **self.agent.named}
