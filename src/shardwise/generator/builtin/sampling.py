"""Draw a token for each row from that row's own random stream."""

from collections.abc import Sequence
from math import isqrt

import numpy as np
import torch
from torch.nn.functional import pad


def draw(logprobs: torch.Tensor, streams: Sequence[np.random.Generator]) -> torch.Tensor:
    """Gumbel-max, first over blocks of the vocabulary and then within the block.

    Inverting the cumulative sum would need fewer random numbers, but then the rounding that another
    batch size brings would often change a rare token. Two levels need 2 sqrt(V) numbers and not V.
    """
    rows, vocabulary = logprobs.shape
    side = isqrt(vocabulary - 1) + 1
    blocks = pad(logprobs, (0, side * side - vocabulary), value=-torch.inf).view(rows, side, side)
    noise = torch.from_numpy(np.stack([stream.gumbel(size=(2, side)) for stream in streams])).to(logprobs)
    block = (blocks.logsumexp(2) + noise[:, 0]).argmax(1)
    return block * side + (blocks[torch.arange(rows, device=block.device), block] + noise[:, 1]).argmax(1)


def likeliest_only(logprobs: torch.Tensor, top_k: int | None, top_p: float) -> torch.Tensor:
    if top_k:
        least = logprobs.topk(min(top_k, logprobs.shape[1])).values[:, -1:]
        logprobs = logprobs.masked_fill(logprobs < least, -torch.inf).log_softmax(1)
    if top_p < 1:
        ordered = logprobs.sort(descending=True).values
        last = (ordered.exp().cumsum(1) < top_p).sum(1, keepdim=True).clamp(max=logprobs.shape[1] - 1)
        logprobs = logprobs.masked_fill(logprobs < ordered.gather(1, last), -torch.inf).log_softmax(1)
    return logprobs
