"""What is asked of a generator, and what it answers. Nothing in an answer is reconstructed later."""

from typing import Literal

import msgspec

from shardwise.rl.records.arrays import Ids, Reals
from shardwise.rl.records.rollout import Sampling, sample_seed

__all__ = ["Drawn", "Request", "Response", "Sampling", "StopReason", "sample_seed"]

StopReason = Literal["eos", "stop", "length"]


class Request(msgspec.Struct, frozen=True, eq=False):
    """One reply to sample. The requests of a group share one `prompt` array."""

    prompt: Ids  # with every token that stands for an image
    seed: int
    sampling: Sampling
    images: tuple[bytes, ...] = ()  # as in their files, in the order of the prompt


class Drawn(msgspec.Struct, frozen=True, eq=False):
    """Consecutive tokens that one version of the weights sampled."""

    tokens: Ids
    logprobs: Reals
    version: int


class Response(msgspec.Struct, frozen=True, eq=False):
    """A whole reply. It has several parts if it went on across a sync."""

    parts: list[Drawn]
    stop_reason: StopReason
    text: str  # what a reward function sees: no special tokens, and nothing from a stop string on
