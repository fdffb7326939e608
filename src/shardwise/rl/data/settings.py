from typing import Annotated, Any, Literal

from msgspec import field

from shardwise.base.settings import Count, CountOrZero, Fraction, Number, Positive, PositiveOrZero, Section, Text, doc

DATASET_PREFIX = "hf:"
TEMPLATE_COLUMNS = ("tools", "documents", "chat_template_kwargs")


class DataSettings(Section, frozen=True):
    train: Annotated[
        list[Text],
        doc("prompt files or globs, or `hf:NAME:SPLIT` for a Hugging Face dataset; `train` needs it, or `sources`"),
    ] = []  # noqa: RUF012
    val: Annotated[list[Text], doc("held-out prompts, in the same forms")] = []  # noqa: RUF012
    prompt_column: Annotated[Text, doc("holds a string, or a list of chat messages")] = "prompt"
    answer_column: Annotated[Text, doc("holds what the built-in rewards compare with; `a.b` looks inside `a`")] = (
        "answer"
    )
    image_column: Annotated[Text, doc("holds a row's images, if it has any")] = "images"
    source_column: Annotated[Text, doc("names a row's source, for the metrics; without it, the file does")] = (
        "data_source"
    )
    system: Annotated[str | None, doc("system message for prompts that have none")] = None
    template: Annotated[
        Text, doc("`model` for the model's chat template if it has one, `raw` for none, or a Jinja file")
    ] = "model"
    template_options: Annotated[dict[str, Any], doc("variables for the template, such as `enable_thinking`")] = {}  # noqa: RUF012
    template_columns: Annotated[
        list[Text], doc("columns that the template gets as variables, where a row has them")
    ] = field(default_factory=lambda: list(TEMPLATE_COLUMNS))
    max_prompt_tokens: Annotated[Count | None, doc("longest prompt; by default what the model's context leaves")] = None
    overlong: Annotated[
        Literal["refuse", "drop", "truncate_left", "truncate_middle", "truncate_right"],
        doc("what happens to a longer one"),
    ] = "refuse"
    shuffle: Annotated[bool, doc("take the prompts in a new order each epoch")] = True
    drop_last: Annotated[bool, doc("end an epoch with its last full step, and not fill that from the next")] = False
    retire_after: Annotated[
        Count | None,
        doc("leave a prompt out once all samples have reached `val.passing` in this many of its groups in a row"),
    ] = None
    accept_changes: Annotated[bool, doc("let a resume go on with other data, and keep its optimizer")] = False


class RolloutSettings(Section, frozen=True):
    prompts: Annotated[Count, doc("prompts a step")] = 8
    n: Annotated[Count, doc("samples a prompt")] = 8
    max_new_tokens: Annotated[Count, doc("longest response")] = 256
    temperature: Annotated[Positive, doc("sampling temperature")] = 1.0
    top_p: Annotated[Fraction, doc("sample and train among the likeliest tokens that make up this probability")] = 1.0
    top_k: Annotated[Count | None, doc("sample and train among this many likeliest tokens")] = None
    stop: Annotated[list[Text], doc("strings that end a response")] = []  # noqa: RUF012
    ahead: Annotated[CountOrZero, doc("versions by which samples may lag the trainer; 0 is synchronous")] = 0
    in_flight: Annotated[
        Literal["continue", "finish"], doc("whether a reply goes on with the new weights at a sync, or ends first")
    ] = "finish"


class SftSettings(Section, frozen=True):
    rows: Annotated[Count, doc("rows in a step of `algorithm.loss=sft`")] = 32


class ValidationSettings(Section, frozen=True):
    every: Annotated[Count | None, doc("steps between validations; the last step always has one")] = None
    at_start: Annotated[bool, doc("also validate before the first step")] = True
    n: Annotated[Count, doc("samples a prompt")] = 1
    temperature: Annotated[PositiveOrZero, doc("sampling temperature; 0 takes the likeliest token")] = 0.0
    top_p: Annotated[Fraction, doc("sample among the likeliest tokens that make up this probability")] = 1.0
    top_k: Annotated[Count | None, doc("sample among this many likeliest tokens")] = None
    max_new_tokens: Annotated[Count | None, doc("longest response; by default as in training")] = None
    passing: Annotated[Number, doc("the score from which a sample passes, for pass@k and `data.retire_after`")] = 1.0
