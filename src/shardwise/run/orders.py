"""What is asked of the sampler."""

from collections.abc import Callable
from typing import Any, NamedTuple

from shardwise.rl.data.examples import Example
from shardwise.rl.records.requests import Sampling


class Order(NamedTuple):
    """Some rows to sample together."""

    examples: list[Example]
    n: int  # episodes for each
    sampling: Sampling
    finished: int  # steps, as a reward is told
    step: int | None  # None for validation. With a row's slot it decides the seeds
    first_slot: int = 0
    function: Callable[..., Any] | None = None  # an agent, in place of the config's
