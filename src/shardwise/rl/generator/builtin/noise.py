"""Each sample's random numbers: those of NumPy's generator for its seed, computed on the device.

That generator is PCG64. Its state of 128 bits follows s -> A s + c, so with d for the next difference of states,
the state k draws on is s + (1 + A + ... + A^(k-1)) d. All the numbers for a token then come from one multiplication.
A number of 128 bits is a high and a low int64, whose arithmetic wraps around.
"""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from shardwise.weights import device

WORDS = 4  # of a stream: the state, then the difference
_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_HALF = (1 << 32) - 1
_SIGN = -(1 << 63)
_FRACTION_BITS = 53


def streams(seeds: Sequence[int], drawn: Sequence[int]) -> Tensor:
    """On the host, [WORDS, seeds]: the stream of each seed, after so many numbers were drawn from it."""
    states, differences = [], []
    for seed, count in zip(seeds, drawn, strict=True):
        generator = np.random.PCG64(seed).advance(count).state["state"]
        states.append(generator["state"])
        differences.append((_MULTIPLIER - 1) * generator["state"] + generator["inc"])
    return torch.cat([_words(states), _words(differences)])


def gumbel(streams: Tensor, count: int) -> Tensor:
    """The next `count` numbers of each stream, [streams, count] in fp32. The streams move on, in place."""
    state_high, state_low, *difference = streams[:, :, None]
    high, low = _multiply(*difference, *_factors(count, streams.device))
    next_difference = [high[:, -1], low[:, -1]]
    low = low[:, :-1] + state_low
    carry = (low ^ _SIGN) < (state_low ^ _SIGN)
    high = high[:, :-1] + state_high + carry
    streams.copy_(torch.stack([high[:, -1], low[:, -1], *next_difference]))

    folded, turn = high ^ low, (high >> 58) & 63
    wrapped = (folded << 1) << (63 - turn)
    bits = wrapped | ((folded >> turn) & ~((torch.full_like(turn, -2)) << (63 - turn)))
    # NumPy draws again after a 0, which comes once in 2^53.
    fraction = ((bits >> (64 - _FRACTION_BITS)) & ((1 << _FRACTION_BITS) - 1)).clamp(min=1)
    uniform: Tensor = 1 - fraction.double() * 2.0**-_FRACTION_BITS
    return uniform.log_().neg_().log_().neg_().float()


def _multiply(high: Tensor, low: Tensor, other_high: Tensor, other_low: Tensor) -> tuple[Tensor, Tensor]:
    """The low 128 bits of the product."""
    upper, lower = _upper_half(low), low & _HALF
    other_upper, other_lower = _upper_half(other_low), other_low & _HALF
    first = upper * other_lower + _upper_half(lower * other_lower)
    second = lower * other_upper + (first & _HALF)
    overflow = upper * other_upper + _upper_half(first) + _upper_half(second)
    return overflow + high * other_low + low * other_high, low * other_low


def _upper_half(word: Tensor) -> Tensor:
    return (word >> 32) & _HALF


@cache
def _factors(count: int, on: torch.device) -> Tensor:
    """What the difference is multiplied by: for each of the next states, and last for the difference after them."""
    factors, total, power = [], 0, 1
    for _ in range(count):
        total, power = (total + power) % (1 << 128), power * _MULTIPLIER % (1 << 128)
        factors.append(total)
    return device.upload(_words([*factors, power]), on)


def _words(numbers: Iterable[int]) -> Tensor:
    """[2, numbers]: the high words, and the low ones."""
    pairs = [divmod(number % (1 << 128), 1 << 64) for number in numbers]
    return torch.from_numpy(np.array(pairs, dtype=np.uint64).view(np.int64).T.copy())
