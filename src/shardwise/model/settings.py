from typing import Annotated, Literal

from shardwise.settings import Section, Text, doc


class ModelSettings(Section, frozen=True):
    path: Annotated[Text, doc("hub name or folder")]
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16"],
        doc("what trainer and generator compute in; `auto` is bfloat16 on an accelerator. Masters are always fp32"),
    ] = "auto"
