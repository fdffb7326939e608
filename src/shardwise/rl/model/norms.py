"""Compute a model's RMS norms in one kernel each, where transformers takes eight."""

import copy
import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from shardwise.weights import device
from shardwise.weights.device import kernels, shortcuts


def fuse(model: Any, on: torch.device, dtype: torch.dtype) -> int:
    """If the device has the kernel and it passes a trial. Returns how many norms use it."""
    norms = [module for module in model.modules() if _is_usual(module)] if kernels.available(on) else []
    one_of_each = {(type(norm), norm.weight.shape): norm for norm in norms}
    for norm in one_of_each.values():
        fast, plain = (partial(_try, forward, norm, on, dtype) for forward in (_fused, type(norm).forward))
        if not shortcuts.passes("the fused kernel for norms", fast, plain, shortcuts.rounding(dtype)):
            return 0
    for norm in norms:
        norm.forward = partial(_fused, norm)
    return len(norms)


def _fused(norm: Any, hidden_states: Tensor) -> Any:
    if hidden_states.dtype != norm.weight.dtype:  # the kernel takes one dtype
        return type(norm).forward(norm, hidden_states)
    return rms_norm(hidden_states, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _definition(norm: Any, states: Tensor) -> Any:
    return norm.weight * states / (states.square().mean(-1, keepdim=True) + norm.variance_epsilon).sqrt()


def _is_usual(module: Any) -> bool:
    """Whether it is an RMS norm and nothing more. Some add 1 to their weight, or have groups or a gate."""
    if not hasattr(module, "variance_epsilon") or list(module._parameters) != ["weight"] or module._modules:
        return False
    if module._buffers or module.weight is None or module.weight.ndim != 1:
        return False
    if len(inspect.signature(type(module).forward).parameters) != 2:
        return False
    wanted = _try(_definition, module, device.HOST, torch.float32)[0]
    try:
        found = _try(type(module).forward, module, device.HOST, torch.float32)[0]
    except Exception:  # it takes another shape, and may refuse ours in any way
        return False
    return found.shape == wanted.shape and torch.allclose(found, wanted, rtol=1e-4, atol=1e-6)


def _try(forward: Any, norm: Any, on: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """The output and the gradients, with a weight of the trial's own: the real one may be sharded."""
    width = norm.weight.shape[0]
    with shortcuts.differentiating():
        weight, states, of_output = shortcuts.random_tensors([(width,), (2, 3, width), (2, 3, width)], on, dtype)
        states[0] *= 0.003  # where the epsilon matters
        stand_in = copy.copy(norm)
        stand_in._parameters = {"weight": nn.Parameter(weight)}
        output = forward(stand_in, states.requires_grad_())
        return [output, *torch.autograd.grad(output, (states, stand_in.weight), of_output.to(output.dtype))]
