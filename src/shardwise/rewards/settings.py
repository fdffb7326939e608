from typing import Annotated

from shardwise.settings import Count, Positive, Section, doc


class ScoringSettings(Section, frozen=True):
    workers: Annotated[Count, doc("processes that run the reward function")] = 1
    timeout: Annotated[Positive, doc("seconds that one call of it may take")] = 60.0
