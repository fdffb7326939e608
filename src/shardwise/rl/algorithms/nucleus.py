"""Keep the trainer's logits to the ids that top-p and top-k left the sampler."""

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.rl.algorithms.distribution import Distribution
from shardwise.rl.records.choices import MOST_LISTED
from shardwise.weights import device

_OUTSIDE = -3e4  # has no probability at any useful temperature, and is finite in every dtype


def restrict(
    logits: Tensor, targets: Tensor, table: Tensor, distribution: Distribution, group: dist.ProcessGroup | None = None
) -> Tensor:
    """Logits of [tokens, ids], with no probability and no gradient outside each token's nucleus.

    A listed nucleus is the sampler's own. A wider one is its target and the likeliest others by these logits, as many
    as the sampler had. That can only trade ids at its edge, for others that are at least as likely.

    Args:
        table: on the host, a row for each token: the size of its nucleus, or 0 for all ids; then the listed members
            other than the target, padded with -1. With no columns, nothing is restricted.
        group: the ranks that hold equal slices of the ids, in order, if they are split. All of them must call this.
    """
    if not table.numel():
        return logits
    width = logits.shape[1]
    first_id = width * dist.get_rank(group) if group else 0
    uploaded = device.upload(table, logits.device)

    listed = torch.cat([targets[:, None], uploaded[:, 1:]], 1) - first_id
    listed = torch.where((listed >= 0) & (listed < width), listed, width)  # the others go to a spare column
    inside = (uploaded[:, :1] == 0).repeat(1, width + 1).scatter_(1, listed, True)[:, :width]

    (wide,) = (table[:, 0] > MOST_LISTED).nonzero(as_tuple=True)
    if len(wide):
        wide = device.upload(wide, logits.device)
        ranked = logits.detach()[wide].masked_fill_(inside[wide], torch.inf)
        ranked[:, max(0, distribution.vocabulary - first_id) :].fill_(-torch.inf)
        for token in distribution.banned:
            if 0 <= token - first_id < width:
                ranked[:, token - first_id].fill_(-torch.inf)
        inside[wide] = _highest(ranked, uploaded[wide, :1], int(table[:, 0].max()), group)
    return torch.where(inside, logits, _OUTSIDE)


def _highest(ranked: Tensor, counts: Tensor, most: int, group: dist.ProcessGroup | None) -> Tensor:
    """A mask of each row's highest values, over all the group's slices. `counts`, [rows, 1], are at most `most`."""
    values, ids = ranked.topk(min(most, ranked.shape[1]))
    if group:
        gathered = [torch.empty_like(values) for _ in range(dist.get_world_size(group))]
        dist.all_gather(gathered, values, group)
        holders = torch.cat(gathered, 1).argsort(dim=1, descending=True, stable=True) // values.shape[1]
        counts = (_first_columns(holders, counts) & (holders == dist.get_rank(group))).sum(1, keepdim=True)
    return torch.zeros_like(ranked, dtype=torch.bool).scatter_(1, ids, _first_columns(ids, counts))


def _first_columns(like: Tensor, counts: Tensor) -> Tensor:
    return torch.arange(like.shape[1], device=like.device) < counts
