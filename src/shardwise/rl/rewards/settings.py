from typing import Annotated, Any

from shardwise.base.settings import Count, CountOrZero, Fraction, Positive, Section, doc


class ScoringSettings(Section, frozen=True):
    workers: Annotated[Count, doc("processes that run the reward function")] = 1
    concurrency: Annotated[Count, doc("calls of an async function that each has under way")] = 32
    timeout: Annotated[Positive, doc("seconds that one call may take")] = 60.0
    retries: Annotated[CountOrZero, doc("further tries after a call fails")] = 0
    drop_rate: Annotated[
        Fraction, doc("the part of all groups that may be dropped because a call failed for good; 0 stops the run")
    ] = 0.0
    kwargs: Annotated[dict[str, Any], doc("further arguments for the function")] = {}  # noqa: RUF012
