from typing import Annotated, Any, Literal

from shardwise.base.settings import Count, Positive, Section, Text, doc


class ModelSettings(Section, frozen=True):
    path: Annotated[Text, doc("hub name, folder or URL")]
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16"],
        doc("what trainer and generator compute in; `auto` is bfloat16 on an accelerator. Masters are always fp32"),
    ] = "auto"
    context: Annotated[
        Count | None, doc("most tokens in a sample, in place of a rotary model's `max_position_embeddings`")
    ] = None
    packing: Annotated[bool, doc("pack sequences and share their prompts, if the model allows it")] = True
    image_options: Annotated[dict[str, Any], doc("settings for the image processor, such as `max_pixels`")] = {}  # noqa: RUF012
    revision: Annotated[
        Text | None,
        doc("branch, tag or commit of a model on the hub; a resume takes the commit that the run began with"),
    ] = None


class LoraSettings(Section, frozen=True):
    rank: Annotated[Count | None, doc("train LoRA adapters of this rank, and not the weights")] = None
    alpha: Annotated[Positive, doc("an adapter's output is scaled by this over the rank")] = 32.0
    targets: Annotated[
        list[Text],
        doc(
            "names of linear layers to adapt, `experts`, `all-linear` for all of both, or `peft-default`; "
            "by default every linear layer of the language model's blocks"
        ),
    ] = []  # noqa: RUF012
