"""What is asked of a generator, and the record of what it did. Nothing in it is reconstructed later."""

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


class Request(msgspec.Struct, frozen=True):
    """One prompt, with a seed for each of its samples."""

    prompt: tuple[int, ...]
    seeds: tuple[int, ...]


class Rollout(msgspec.Struct, frozen=True):
    prompt: tuple[int, ...]
    response: tuple[int, ...]
    logprobs: tuple[float, ...]  # for each token of the response, as is the mask
    loss_mask: tuple[bool, ...]
    stop_reason: StopReason
    sampling: Sampling
    version: int  # of the weights

    def __len__(self) -> int:
        return len(self.prompt) + len(self.response)


class Sample(msgspec.Struct, frozen=True):
    """A rollout, ready to train on."""

    rollout: Rollout
    advantage: float


def sample_seed(run_seed: int, step: int | None, slot: int, place: int) -> int:
    """Fixed before the work is divided, so it does not matter who samples. Validation has no step."""
    return xxhash.xxh3_64_intdigest(f"{run_seed} {step} {slot} {place}".encode())
