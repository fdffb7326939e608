"""The gated delta rule over separate sequences, plainly or by flash-linear-attention's kernels.

A head's state S is a matrix of [key width, value width] in fp32. With query q and key k scaled to length 1, a token
makes it `exp(decay) S`, then adds `strength k (value - k S)`, and gives `q S` over the root of the keys' width.
"""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwise.rl.model.delta_net import DeltaShape
from shardwise.weights import device
from shardwise.weights.device import recurrent_kernels, shortcuts

CHUNK = 64  # tokens that are solved for together, here as in the kernels


class DeltaTokens(NamedTuple):
    """As in `DeltaInputs`, but after the convolution, and with one dimension for rows and tokens."""

    query: Tensor
    key: Tensor
    value: Tensor
    decay: Tensor
    strength: Tensor

    def with_equal_heads(self) -> "DeltaTokens":
        group = self.value.shape[1] // self.key.shape[1]
        if group == 1:
            return self
        return self._replace(query=self.query.repeat_interleave(group, 1), key=self.key.repeat_interleave(group, 1))

    def normalised(self) -> "DeltaTokens":
        """In fp32, as the plain path takes them."""
        query, key, *others = (each.float() for each in self)
        query, key = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (query, key))
        return DeltaTokens(query * key.shape[-1] ** -0.5, key, *others).with_equal_heads()

    def for_the_kernels(self, new_dimension: int) -> dict[str, Tensor]:
        tensors = [each.unsqueeze(new_dimension) for each in self.with_equal_heads()]
        return dict(zip(("q", "k", "v", "g", "beta"), tensors, strict=True))


class Scan:
    """The rule over sequences that follow one another, the longest first. It serves every layer."""

    def __init__(self, lengths: Sequence[int], on: torch.device) -> None:
        self._lengths, self._on = np.array(lengths), on
        self._bounds = np.array([0, *accumulate(lengths)])

    def __call__(self, tokens: DeltaTokens, before: Tensor, *, kernel: bool) -> tuple[Tensor, Tensor]:
        """From each sequence's state before it, the tokens' outputs and each sequence's state after it."""
        if kernel:
            output, after = recurrent_kernels.scan(tokens.for_the_kernels(0), *self._bounds_twice, before)
            return output[0], after
        counts, places, back = self._chunks
        chunked = [_padded(each).index_select(0, places).unflatten(0, (-1, CHUNK)) for each in tokens.normalised()]
        output, after = _scan_chunks(
            DeltaTokens(*(each.transpose(1, 2).contiguous() for each in chunked)), counts, before
        )
        return output.transpose(1, 2).flatten(0, 1).index_select(0, back).to(tokens.value.dtype), after

    @cached_property
    def _bounds_twice(self) -> tuple[Tensor, Tensor]:
        """On the device and on the host, so that the kernels need not read them back."""
        return device.upload(torch.from_numpy(self._bounds), self._on), torch.from_numpy(self._bounds)

    @cached_property
    def _chunks(self) -> tuple[list[int], Tensor, Tensor]:
        """All first chunks, then all second ones and so on: how many there are, their tokens, and the way back."""
        step, sequence = np.nonzero(np.arange(0, self._lengths[0], CHUNK)[:, None] < self._lengths)
        within = step[:, None] * CHUNK + np.arange(CHUNK)
        places = np.where(
            within < self._lengths[sequence, None], self._bounds[sequence, None] + within, self._bounds[-1]
        )
        back = np.argsort(places, axis=None)[: self._bounds[-1]]
        there, back_again = (device.upload(torch.from_numpy(each), self._on) for each in (places.ravel(), back))
        return np.bincount(step).tolist(), there, back_again


def scan_next(tokens: DeltaTokens, state: Tensor, *, kernel: bool) -> Tensor:
    """One token for each row. It updates the rows' `state` in place."""
    if kernel:
        output, after = recurrent_kernels.scan_next(tokens.for_the_kernels(1), state)
        state.copy_(after)
        return output[:, 0]
    query, key, value, decay, strength = tokens.normalised()
    state.mul_(decay.exp()[..., None, None])
    written = strength[..., None, None] * (value[:, :, None] - key[:, :, None] @ state)
    state.addcmul_(key[..., None], written)
    return (query[:, :, None] @ state)[:, :, 0].to(tokens.value.dtype)


@cache
def uses_kernels(shape: DeltaShape, on: torch.device) -> bool:
    """Whether flash-linear-attention's kernels run on this device, and pass a trial with such heads."""
    return recurrent_kernels.pass_trial("flash-linear-attention", partial(_try, shape, on), on, shape.dtype)


def _try(shape: DeltaShape, on: torch.device, *, kernel: bool) -> list[Tensor]:
    """The outputs and last states of a scan, the gradients through both, and then those of one more token."""
    lengths, heads = [150, 64, 1], shape.value_heads
    keys, values = (sum(lengths), shape.key_heads, shape.key_width), (sum(lengths), heads, shape.value_width)
    states = (len(lengths), heads, shape.key_width, shape.value_width)
    with shortcuts.differentiating():
        shapes = [keys, keys, values, values[:2], values[:2], states, values, states]
        query, key, value, decay, strength, before, of_output, of_after = shortcuts.random_tensors(
            shapes, on, shape.dtype
        )
        tokens = DeltaTokens(query, key, value, decay.float().sigmoid() / -20, strength.sigmoid())
        before = before.float()
        inputs = [each.requires_grad_() for each in (*tokens, before)]
        output, after = Scan(lengths, on)(tokens, before, kernel=kernel)
        gradients = torch.autograd.grad((output, after), inputs, (of_output, of_after.float() * shape.key_width**-0.5))
        state = before.detach().clone()
        following = scan_next(DeltaTokens(*(each.detach()[: len(state)] for each in tokens)), state, kernel=kernel)
    return [output, after, *gradients, following, state]


def _padded(tensor: Tensor) -> Tensor:
    """With one more token of zeros, which leaves a state as it is."""
    return pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, 1))


def _scan_chunks(chunks: DeltaTokens, counts: list[int], state: Tensor) -> tuple[Tensor, Tensor]:
    """The tensors are [chunks, heads, tokens, ...]. Step i takes the next `counts[i]` chunks, for the first states."""
    query, key, value, decay, strength = chunks
    faded = decay.cumsum(-1)[..., None]  # from the chunk's start to each token
    later = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=key.device).triu(1)
    between = (faded - faded.mT).masked_fill(later, -torch.inf).exp()
    strong_key = strength[..., None] * key
    # What a token writes depends on what those before it wrote. Solved, it is `own - reader @ state`.
    solved = torch.linalg.solve_triangular(
        strong_key @ key.mT * between,
        torch.cat([strength[..., None] * value, strong_key * faded.exp()], -1),
        upper=False,
        unitriangular=True,
    )
    at_the_end = faded[..., -1:, :]
    of_chunks = (
        *solved.split([value.shape[-1], key.shape[-1]], -1),
        query * faded.exp(),
        query @ key.mT * between,
        key * (at_the_end - faded).exp(),
        at_the_end.exp(),
    )
    outputs, ended = [], []
    for own, reader, faded_query, scores, faded_key, kept in zip(
        *(each.split(counts) for each in of_chunks), strict=True
    ):
        if len(own) < len(state):
            state, done = state.split([len(own), len(state) - len(own)])
            ended.append(done)
        written = own - reader @ state
        outputs.append(faded_query @ state + scores @ written)
        state = kept * state + faded_key.mT @ written
    return torch.cat(outputs), torch.cat([state, *reversed(ended)])
