"""What is asked of a generator, and what it answers. Nothing in an answer is reconstructed later."""

from typing import Literal

import msgspec
import xxhash

from shardwise.rl.records.arrays import Ids, Reals
from shardwise.rl.records.choices import Experts, Nuclei

StopReason = Literal["eos", "stop", "length"]


class Sampling(msgspec.Struct, frozen=True):
    """Every setting there is: a model's own files add none."""

    temperature: float
    max_new_tokens: int
    vocabulary: int  # ids from here on are never sampled
    eos_ids: tuple[int, ...]
    stop: tuple[str, ...]
    banned: tuple[int, ...] = ()  # nor are these, which stand for images
    top_p: float = 1.0
    top_k: int | None = None
    trained: bool = False  # whether its replies may be trained on, and so come with the generator's choices

    @property
    def keeps_nuclei(self) -> bool:
        return self.trained and self.temperature > 0 and (self.top_p < 1 or self.top_k is not None)


class Request(msgspec.Struct, frozen=True, eq=False):
    """One reply to sample. The requests of a group share one `prompt` array."""

    prompt: Ids  # with every token that stands for an image
    seed: int
    sampling: Sampling
    images: tuple[bytes, ...] = ()  # as in their files, in the order of the prompt
    routed: int = 0  # for how many of the prompt's first tokens the caller has the experts, from earlier turns


class Drawn(msgspec.Struct, frozen=True, eq=False):
    """Consecutive tokens that one version of the weights sampled."""

    tokens: Ids
    logprobs: Reals
    version: int
    nuclei: Nuclei | None = None
    experts: Experts | None = None


class Response(msgspec.Struct, frozen=True, eq=False):
    """A whole reply. It has several parts if it went on across a sync."""

    parts: list[Drawn]
    stop_reason: StopReason
    text: str  # what a reward function sees: no special tokens, and nothing from a stop string on
    prompt_experts: Experts | None = None  # of the prompt's tokens from `Request.routed` on


def sample_seed(run_seed: int, step: int | None, slot: int, place: int) -> int:
    """A sample's seed. It is fixed before the work is divided, so it does not matter who samples."""
    return xxhash.xxh3_64_intdigest(f"{run_seed} {step} {slot} {place}".encode())
