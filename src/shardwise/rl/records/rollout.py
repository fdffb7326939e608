"""What is asked of a generator, and the record of what it did. Nothing in it is reconstructed later."""

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec
import xxhash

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


class Request(msgspec.Struct, frozen=True):
    """One prompt, with a seed for each of its samples."""

    prompt: tuple[int, ...]
    seeds: tuple[int, ...]
    images: tuple[bytes, ...] = ()  # as in their files
    text: str = ""  # of a prompt with images, before each was given its tokens

    @property
    def image_keys(self) -> tuple[str, ...]:
        return tuple(map(xxhash.xxh3_128_hexdigest, self.images))

    def rollouts(
        self, ends: Iterable[tuple[Sequence[int], Sequence[float], StopReason]], sampling: Sampling, version: int
    ) -> list["Rollout"]:
        """From each sample's tokens, their log-probabilities, and why it ended."""
        keys = self.image_keys
        return [
            Rollout(self.prompt, tuple(tokens), tuple(logprobs), (True,) * len(tokens), reason, sampling, version, keys)
            for tokens, logprobs, reason in ends
        ]


class Rollout(msgspec.Struct, frozen=True):
    prompt: tuple[int, ...]
    response: tuple[int, ...]
    logprobs: tuple[float, ...]  # for each token of the response, as is the mask
    loss_mask: tuple[bool, ...]
    stop_reason: StopReason
    sampling: Sampling
    version: int  # of the weights
    images: tuple[str, ...] = ()  # by key, so that a group's travel once

    def __len__(self) -> int:
        return len(self.prompt) + len(self.response)


class Sample(msgspec.Struct, frozen=True):
    """A rollout, ready to train on."""

    rollout: Rollout
    advantage: float
    weight: float = 1.0  # of each of its tokens in the loss


def sample_seed(run_seed: int, step: int | None, slot: int, place: int) -> int:
    """Fixed before the work is divided, so it does not matter who samples. Validation has no step."""
    return xxhash.xxh3_64_intdigest(f"{run_seed} {step} {slot} {place}".encode())
