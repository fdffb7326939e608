"""A packed row that several ranks share: each has a part of its tokens, and trades them for heads where tokens meet.

Around attention or a recurrence, a rank has all of the row's tokens for some of the heads. What it computes there
knows nothing of the other ranks.
"""

from functools import cache
from math import gcd
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.rl.model.collectives import exchange
from shardwise.weights import device


class RowPart:
    """This rank's consecutive tokens of a row. All parts are equally long, so the last ones may end in filler."""

    def __init__(self, tokens: int, group: dist.ProcessGroup) -> None:
        self.tokens, self.group = tokens, group
        self.length = -(-tokens // group.size())
        self.start = group.rank() * self.length
        self.real = max(0, min(self.length, tokens - self.start))  # how many of its tokens are not filler

    def own(self, whole: Tensor, dim: int) -> Tensor:
        """This rank's entries, of one for each of the row's tokens. Filler repeats the row's last."""
        places = torch.arange(self.start, self.start + self.length, device=whole.device)
        return whole.index_select(dim, places.clamp(max=self.tokens - 1))


class HeadTrade:
    """Deals out the `heads` of one layer, which need not divide by the ranks.

    A tensor may have fewer, if each of them serves an equal run of the heads, as those of keys do.
    """

    def __init__(self, part: RowPart, heads: int) -> None:
        self._part, self._heads = part, heads
        self._rank, self._ranks = part.group.rank(), part.group.size()

    def to_heads(self, tensor: Tensor) -> Tensor:
        """From [own tokens, heads, ...] to [all tokens, own heads, ...]."""
        deal = _deal(self._heads, tensor.shape[1], self._ranks, tensor.device)
        own = deal.counts[self._rank]
        outgoing = tensor.transpose(0, 1).index_select(0, deal.heads)
        arrived = exchange(outgoing, deal.counts, [own] * self._ranks, self._part.group)
        by_sender = torch.unflatten(arrived, 0, (self._ranks, own))
        return by_sender.transpose(1, 2).flatten(0, 1)[: self._part.tokens].contiguous()

    def to_tokens(self, tensor: Tensor) -> Tensor:
        """From [all tokens, own heads, ...] back to [own tokens, heads, ...]."""
        counts = [len(_heads_of(rank, self._heads, self._ranks)) for rank in range(self._ranks)]
        own = counts[self._rank]
        if filler := self._ranks * self._part.length - len(tensor):
            tensor = torch.cat([tensor, tensor.new_zeros((filler, *tensor.shape[1:]))])
        outgoing = tensor[:, :own].unflatten(0, (self._ranks, self._part.length)).transpose(1, 2).flatten(0, 1)
        return exchange(outgoing, [own] * self._ranks, counts, self._part.group).transpose(0, 1).contiguous()

    def own(self, by_head: Tensor) -> Tensor:
        """Of a parameter that is [heads, ...], the entries that go with what `to_heads` gives."""
        deal = _deal(self._heads, len(by_head), self._ranks, by_head.device)
        return by_head.index_select(0, deal.heads.split(deal.counts)[self._rank])


class _Deal(NamedTuple):
    heads: Tensor  # those of the first rank, then those of the second, and so on
    counts: list[int]


@cache
def _deal(heads: int, fewer: int, ranks: int, on: torch.device) -> _Deal:
    """Which of a tensor's `fewer` heads each rank needs, such that each still serves an equal run of its own heads."""
    served = heads // fewer
    by_rank = []
    for rank in range(ranks):
        # A rank with no head computes one all the same, and drops it, so that all take the same steps.
        own = _heads_of(rank, heads, ranks) or range(1)
        within_one = own[0] // served == own[-1] // served
        run = len(own) if within_one else gcd(served, own.start, own.stop)
        by_rank.append([head // served for head in own[::run]])
    order = torch.tensor([head for needed in by_rank for head in needed])
    return _Deal(device.upload(order, on), [len(needed) for needed in by_rank])


def _heads_of(rank: int, heads: int, ranks: int) -> range:
    return range(rank * heads // ranks, (rank + 1) * heads // ranks)
