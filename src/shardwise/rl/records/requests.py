"""What is asked of a generator, and what it answers. Nothing in an answer is reconstructed later."""

from typing import Literal

import msgspec
import xxhash

from shardwise.rl.records.arrays import Ids, Reals

StopReason = Literal["eos", "stop", "length"]


class Sampling(msgspec.Struct, frozen=True):
    """Every setting there is: a model's own files add none."""

    temperature: float
    max_new_tokens: int
    vocabulary: int  # ids from here on are never sampled
    eos_ids: tuple[int, ...]
    stop: tuple[str, ...]
    banned: tuple[int, ...] = ()  # nor are these, which stand for images
    top_p: float = 1.0  # these two are for validation alone, as the trainer has no such mask
    top_k: int | None = None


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


def sample_seed(run_seed: int, step: int | None, slot: int, place: int) -> int:
    """A sample's seed. It is fixed before the work is divided, so it does not matter who samples."""
    return xxhash.xxh3_64_intdigest(f"{run_seed} {step} {slot} {place}".encode())
