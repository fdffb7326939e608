from typing import Annotated, Any

from shardwise.settings import Count, Positive, PositiveOrZero, Section, Text, doc


class DataSettings(Section, frozen=True):
    train: Annotated[Text, doc("prompt file: JSON Lines, JSON or parquet")]
    val: Annotated[Text | None, doc("held-out prompt file")] = None
    prompt_column: Annotated[Text, doc("holds a string, or a list of chat messages")] = "prompt"
    answer_column: Annotated[Text, doc("holds what the built-in rewards compare with")] = "answer"
    system: Annotated[str | None, doc("system message for prompts that have none")] = None
    template: Annotated[
        Text, doc("`model` for the model's chat template if it has one, `raw` for none, or a Jinja file")
    ] = "model"
    template_options: Annotated[dict[str, Any], doc("variables for the template, such as `enable_thinking`")] = {}  # noqa: RUF012
    shuffle: Annotated[bool, doc("take the prompts in a new order each epoch")] = True


class RolloutSettings(Section, frozen=True):
    prompts: Annotated[Count, doc("prompts a step")] = 8
    n: Annotated[Count, doc("samples a prompt")] = 8
    max_new_tokens: Annotated[Count, doc("longest response")] = 256
    temperature: Annotated[Positive, doc("sampling temperature")] = 1.0
    stop: Annotated[list[Text], doc("strings that end a response")] = []  # noqa: RUF012


class ValidationSettings(Section, frozen=True):
    every: Annotated[Count | None, doc("steps between validations; the start and the last step always have one")] = None
    n: Annotated[Count, doc("samples a prompt")] = 1
    temperature: Annotated[PositiveOrZero, doc("sampling temperature; 0 takes the likeliest token")] = 0.0
