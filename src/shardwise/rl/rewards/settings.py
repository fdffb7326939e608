from typing import Annotated, Any

from shardwise.base.settings import Count, CountOrZero, Fraction, Number, Positive, Section, Text, doc

JUDGE, MODEL_PREFIX = "judge", "model:"


def is_function(reward: str) -> bool:
    """Whether a reward worker runs it, as it does all but the judge and the reward models."""
    return reward != JUDGE and not reward.startswith(MODEL_PREFIX)


class ScoringSettings(Section, frozen=True):
    workers: Annotated[Count, doc("processes that run the reward function")] = 1
    concurrency: Annotated[Count, doc("calls of an async function that each has under way; requests to a judge")] = 32
    timeout: Annotated[Positive, doc("seconds that one call may take, a judge's with its waits")] = 60.0
    retries: Annotated[CountOrZero, doc("further tries after a call fails")] = 0
    drop_rate: Annotated[
        Fraction, doc("the part of all groups that may be dropped because a call failed for good; 0 stops the run")
    ] = 0.0
    kwargs: Annotated[dict[str, Any], doc("further arguments for the function")] = {}  # noqa: RUF012
    weights: Annotated[list[Number], doc("what each of several rewards counts for; by default 1")] = []  # noqa: RUF012


class JudgeSettings(Section, frozen=True):
    url: Annotated[Text | None, doc("an OpenAI-compatible server, as in `http://localhost:8000/v1`")] = None
    model: Annotated[Text | None, doc("the model that it is asked for; `reward=judge` requires both")] = None
    prompt: Annotated[
        Text | None,
        doc("a Jinja file, which sees `completion`, `row` and `messages`; by default one that asks for 0 to 1"),
    ] = None
    options: Annotated[dict[str, Any], doc("more of each request, such as `temperature`")] = {}  # noqa: RUF012
    key_variable: Annotated[Text, doc("the environment variable that holds its key")] = "OPENAI_API_KEY"
