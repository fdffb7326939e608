"""Draw a token for each row from that row's own random stream, on the device and without reading from it."""

from collections.abc import Collection, Sequence
from math import isqrt
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwise.rl.algorithms.distribution import log_distribution
from shardwise.rl.generator.builtin import noise
from shardwise.rl.records.arrays import Ids
from shardwise.rl.records.choices import MOST_LISTED
from shardwise.rl.records.requests import Request, Sampling

# What is drawn for a row is a column of numbers. Only a rule that keeps nuclei gives those from SIZE on.
TOKEN, LOGPROB, SIZE, LIKELIEST = range(4)
MOST_DRAWN = LIKELIEST + MOST_LISTED

_FIXED_POINT = 2.0**52
_LEAST_POSSIBLE = -1e20  # log-probability; a banned id's is finite, but lower


class Start(NamedTuple):
    """A sample that is to get a row."""

    request: Request
    tokens: Ids  # the prompt, and those drawn so far
    reuses: bool = False  # whether it may take keys and values that an earlier row left
    experts: bytearray | None = None  # to keep with its prefixes; the scheduler fills it as it learns them

    @property
    def drawn(self) -> int:
        return len(self.tokens) - len(self.request.prompt)


class DrawRule(NamedTuple):
    """The part of a `Sampling` that the device needs. Limits and stops are the host's matter."""

    temperature: float
    vocabulary: int
    banned: tuple[int, ...]
    top_p: float
    top_k: int | None
    keeps_nuclei: bool = False


class DrawRules:
    """Numbers the rules, so that rows with different ones can share a step."""

    def __init__(self) -> None:
        self._known: list[DrawRule] = []

    def number(self, sampling: Sampling) -> int:
        wanted = DrawRule(
            sampling.temperature,
            sampling.vocabulary,
            sampling.banned,
            sampling.top_p,
            sampling.top_k,
            sampling.keeps_nuclei,
        )
        if wanted not in self._known:
            self._known.append(wanted)
        return self._known.index(wanted)

    def height(self, present: Collection[int]) -> int:
        """How many numbers `choose` gives a row, when the rules with these numbers are present."""
        return MOST_DRAWN if any(self._known[number].keeps_nuclei for number in set(present)) else SIZE

    def choose(self, logits: Tensor, streams: Tensor, numbers: Tensor, present: Collection[int]) -> Tensor:
        """As `choose`, each row by the rule with its number. All of `numbers` are among `present`."""
        first, *others = sorted(present)
        before = streams.clone() if others else streams
        height = self.height(present)
        drawn = _padded(choose(logits, streams, self._known[first]), height)
        for number in others:
            moved = before.clone()
            drawn = torch.where(numbers == number, _padded(choose(logits, moved, self._known[number]), height), drawn)
            streams.copy_(torch.where(numbers == number, moved, streams))
        return drawn


def streams_for(starts: Sequence[Start], logits: Tensor) -> Tensor:
    """The random streams of these samples, on the host."""
    used = [start.drawn * 2 * _side(min(start.request.sampling.vocabulary, logits.shape[1])) for start in starts]
    return noise.streams([start.request.seed for start in starts], used)


def choose(logits: Tensor, streams: Tensor, rule: DrawRule) -> Tensor:
    """[numbers, rows] in fp32, which holds any id exactly: each row's next token, its log-probability and nucleus."""
    logprobs = log_distribution(logits, rule.temperature, rule.vocabulary, rule.banned)
    if rule.temperature:
        logprobs = likeliest_only(logprobs, rule.top_k, rule.top_p)
        tokens = draw(logprobs, streams)
    else:
        tokens = logprobs.argmax(1)
    drawn = torch.stack([tokens.float(), logprobs.gather(1, tokens[:, None])[:, 0]])
    if not rule.keeps_nuclei:
        return drawn
    sizes = (logprobs > _LEAST_POSSIBLE).sum(1)
    likeliest = logprobs.topk(min(MOST_LISTED, logprobs.shape[1])).indices
    return torch.cat([drawn, sizes[None].float(), likeliest.T.float()])


def draw(logprobs: Tensor, streams: Tensor) -> Tensor:
    """Gumbel-max, first over blocks of the vocabulary and then within the block.

    Inverting the cumulative sum would need fewer random numbers, but then the rounding that another
    batch size brings would often change a rare token. Two levels need 2 sqrt(V) numbers and not V.
    """
    rows, vocabulary = logprobs.shape
    side = _side(vocabulary)
    blocks = pad(logprobs, (0, side * side - vocabulary), value=-torch.inf).view(rows, side, side)
    of_blocks, within = noise.gumbel(streams, 2 * side).split(side, 1)
    block = torch.argmax(blocks.logsumexp(2) + of_blocks, 1)
    members = blocks.gather(1, block[:, None, None].expand(rows, 1, side))[:, 0]
    return block * side + torch.argmax(members + within, 1)


def likeliest_only(logprobs: Tensor, top_k: int | None, top_p: float) -> Tensor:
    if top_k:
        least = logprobs.topk(min(top_k, logprobs.shape[1])).values[:, -1:]
        logprobs = logprobs.masked_fill(logprobs < least, -torch.inf).log_softmax(1)
    if top_p < 1:
        ordered = logprobs.sort(descending=True).values
        # In whole numbers: under deterministic algorithms, CUDA refuses a running sum of floats.
        mass = (ordered.exp() * _FIXED_POINT).long().cumsum(1).float()
        last = (mass < top_p * _FIXED_POINT).sum(1, keepdim=True).clamp(max=logprobs.shape[1] - 1)
        logprobs = logprobs.masked_fill(logprobs < ordered.gather(1, last), -torch.inf).log_softmax(1)
    return logprobs


def _padded(drawn: Tensor, height: int) -> Tensor:
    return drawn if len(drawn) == height else pad(drawn, (0, 0, 0, height - len(drawn)))


def _side(vocabulary: int) -> int:
    return isqrt(vocabulary - 1) + 1
