from typing import Annotated, Literal

import msgspec

from shardwise.settings import Count, Section, Text, doc


class GeneratorSettings(Section, frozen=True):
    engine: Annotated[Literal["builtin"], doc("the engine that samples")] = "builtin"
    replicas: Annotated[Count, doc("copies of the engine, each in its own process")] = 1
    tp: Annotated[Literal[1], doc("tensor-parallel ranks of a replica")] = 1
    batch: Annotated[Count, doc("most sequences that a replica decodes at once")] = 64
    python: Annotated[Text | None, doc("the interpreter that has the engine, where it is not the trainer's")] = None


class GeneratorSetup(msgspec.Struct, frozen=True):
    model_folder: str
    dtype: str
    generator: GeneratorSettings
    name: str
    device: int
