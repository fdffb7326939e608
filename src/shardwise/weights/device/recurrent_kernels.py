"""The fused kernels of gated delta nets, from the packages in which transformers looks for them.

Each raises an `ImportError` without its package, which its trial reports.
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from shardwise.weights.device import kernels, shortcuts


def available(on: torch.device, dtype: torch.dtype) -> bool:
    """In fp32 they would multiply with fewer bits than that has."""
    return kernels.available(on) and dtype != torch.float32


def pass_trial(package: str, trial: Callable[..., Sequence[Tensor]], on: torch.device, dtype: torch.dtype) -> bool:
    """Whether a package's kernels run here, and `trial(kernel=True)` gives what `trial(kernel=False)` does."""
    fast, plain = partial(trial, kernel=True), partial(trial, kernel=False)
    return available(on, dtype) and shortcuts.passes(
        f"the kernels of {package}", fast, plain, shortcuts.rounding(dtype)
    )


def convolve(inputs: Tensor, filters: Tensor) -> Tensor:
    """The causal convolution of [tokens, channels] by [channels, taps], and its SiLU."""
    output: Tensor = _convolutions().causal_conv1d_fn(inputs.t()[None], filters, activation="silu")
    return output[0].t()


def convolve_next(inputs: Tensor, tail: Tensor, filters: Tensor) -> Tensor:
    """The same for one token of each row, [rows, channels], which it shifts into `tail`, [rows, taps - 1, channels]."""
    output: Tensor = _convolutions().causal_conv1d_update(inputs, tail.mT, filters, activation="silu")
    return output


def scan(tokens: dict[str, Tensor], bounds: Tensor, host_bounds: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
    """The gated delta rule over consecutive sequences in [1, tokens, heads, ...]. Also their last states."""
    output, after = _delta_rules().chunk_gated_delta_rule(
        **tokens,
        initial_state=before,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=bounds,
        cu_seqlens_cpu=host_bounds,
    )
    return output, after


def scan_next(tokens: dict[str, Tensor], before: Tensor) -> tuple[Tensor, Tensor]:
    """The same for [rows, 1, heads, ...]."""
    output, after = _delta_rules().fused_recurrent_gated_delta_rule(
        **tokens, initial_state=before, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    return output, after


def _convolutions() -> Any:
    return import_module("causal_conv1d")


def _delta_rules() -> Any:
    return import_module("fla.ops.gated_delta_rule")
