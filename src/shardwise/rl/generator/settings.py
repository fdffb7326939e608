from typing import Annotated, Any, Literal

import msgspec

from shardwise.base.settings import Count, Section, Text, doc
from shardwise.rl.model.settings import LoraSettings, ModelSettings


class GeneratorSettings(Section, frozen=True):
    engine: Annotated[Literal["builtin", "vllm"], doc("the engine that samples")] = "builtin"
    replicas: Annotated[Count, doc("copies of the engine")] = 1
    tp: Annotated[Count, doc("tensor-parallel ranks of a replica; vLLM only")] = 1
    batch: Annotated[
        Count | None,
        doc("most sequences that a replica decodes at once; by default 64 on a CPU, else what its memory holds"),
    ] = None
    engine_args: Annotated[dict[str, Any], doc("arguments for `vllm.LLM`, which it gets as they are")] = {}  # noqa: RUF012
    python: Annotated[Text | None, doc("the interpreter that has the engine, where it is not the trainer's")] = None


BUILTIN_BATCH = 64
BUILTIN_BATCH_ON_AN_ACCELERATOR = 1024  # at most; more would be little faster


class WeightFiles(msgspec.Struct, frozen=True):
    """For a generator with no trainer, which loads the model's folder as its engine would by itself."""

    version: int = 0  # that its replies carry
    adapter: str | None = None  # a folder with the LoRA adapters, as an export writes them


class GeneratorSetup(msgspec.Struct, frozen=True):
    model: ModelSettings  # its path is a folder
    generator: GeneratorSettings
    lora: LoraSettings
    name: str
    devices: list[int]
    budget: int
    longest: int  # no prompt and response together have more tokens
    sleeps: bool = False
    files: WeightFiles | None = None  # None if it pulls its weights
    transport: str = "auto"
    delta: bool = False
    relay: bool = False
    shares: bool = False  # it reads the trainer's own weights, and has no copy
    deterministic: bool = False
    memory: int | None = None  # the most that it may hold on its device in all; None for whatever is free
    records_routing: bool = False  # whether replies that may be trained on come with their experts
