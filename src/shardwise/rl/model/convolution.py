"""The short causal convolution of a gated delta net with its SiLU, plainly or by causal-conv1d's kernels."""

from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import conv2d, silu

from shardwise.rl.model.delta_net import DeltaShape
from shardwise.weights.device import recurrent_kernels, shortcuts


def convolve(inputs: Tensor, filters: Tensor, *, kernel: bool) -> Tensor:
    """[tokens, channels] by [channels, taps]. The first `taps - 1` tokens are only read, and have no output."""
    if kernel:
        return recurrent_kernels.convolve(inputs, filters)[filters.shape[1] - 1 :]
    # As an image of one row with its channels last, which needs no transposed copy.
    output = conv2d(inputs[None, None].permute(0, 3, 1, 2), filters[:, None, None], groups=len(filters))
    return silu(output.permute(0, 2, 3, 1).flatten(0, 2))


def convolve_next(inputs: Tensor, tail: Tensor, filters: Tensor, *, kernel: bool) -> Tensor:
    """One token for each row, [rows, channels]. It is shifted into the row's `tail`, [rows, taps - 1, channels]."""
    if kernel:
        return recurrent_kernels.convolve_next(inputs, tail, filters)
    last = torch.cat([tail, inputs[:, None]], 1)
    tail.copy_(last[:, 1:])
    return silu((last.float() * filters.t()).sum(1).to(inputs.dtype))


@cache
def uses_kernels(shape: DeltaShape, on: torch.device) -> bool:
    """Whether causal-conv1d's kernels run on this device, and pass a trial with such channels."""
    return recurrent_kernels.pass_trial("causal-conv1d", partial(_try, shape, on), on, shape.dtype)


def _try(shape: DeltaShape, on: torch.device, *, kernel: bool) -> list[Tensor]:
    results, tokens, earlier = [], 70, shape.taps - 1
    for channels in dict.fromkeys(shape.channels):
        shapes = [(earlier + tokens, channels), (channels, shape.taps), (tokens, channels), (tokens, earlier, channels)]
        with shortcuts.differentiating():
            inputs, filters, of_output, tail = shortcuts.random_tensors(shapes, on, shape.dtype)
            results += [convolve_next(inputs[:tokens], tail, filters, kernel=kernel), tail]
            output = convolve(inputs.requires_grad_(), filters.requires_grad_(), kernel=kernel)
            results += [output, *torch.autograd.grad(output, (inputs, filters), of_output)]
    return results
