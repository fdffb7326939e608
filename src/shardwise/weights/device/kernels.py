"""The kernels that only CUDA devices have. Each has a plain twin, against which its caller tries it."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

# torch 2.11 has no such argument, and takes grouped heads unasked.
_GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)
_flash_backward = torch.ops.aten._flash_attention_backward
_PROGRAMS = 1024  # several for each multiprocessor
_MOST_PARTS = 16
_LOGITS_A_BLOCK = 4096


class Lengths(NamedTuple):
    """Of the sequences in one call of the variable-length kernel."""

    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int


def available(on: torch.device) -> bool:
    return on.type == "cuda" and torch.cuda.get_device_capability(on) >= (8, 0)


def has_varlen_attention(on: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Whether torch's variable-length flash kernel takes such heads."""
    return available(on) and dtype != torch.float32 and width in range(8, 257, 8)


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, scale: float | None) -> Tensor:
    """Causal, over [tokens, heads, width]. With fewer queries than keys, it takes them for the last ones."""
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    output = varlen_attn(query, key, value, *lengths, scale=scale, window_size=(-1, 0), **_GROUPED_HEADS)
    assert isinstance(output, Tensor)
    return output


def varlen_part(
    inputs: Sequence[Tensor], lengths: Lengths, scale: float | None, window: int | None
) -> tuple[Tensor, Tensor]:
    """As `varlen_attention`, within a window. Also gives the scores' log-sum-exp, as [tokens, heads]."""
    query, key, value = (each.contiguous() for each in inputs)
    # For single queries the kernel regroups the heads, and the log-sum-exp with them.
    lengths = lengths._replace(most_queries=max(lengths.most_queries, 2))
    options = {"scale": scale, "window_size": (window - 1 if window else -1, 0), **_GROUPED_HEADS}
    output, normaliser = varlen_attn(query, key, value, *lengths, return_aux=AuxRequest(lse=True), **options)
    return output, normaliser.t()


def varlen_part_gradients(
    inputs: Sequence[Tensor], results: Sequence[Tensor], lengths: Lengths, scale: float | None, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the inputs of `varlen_part`, from an output, its log-sum-exp and its gradient.

    These may be of a softmax over further keys. torch's own backward pass cannot be told so, so this calls its kernel.
    """
    output, normaliser, of_output = results
    tensors = [each.contiguous() for each in (of_output, *inputs, output, normaliser.t())]
    no_dropout, unused = output.new_empty(2, dtype=torch.uint64), output.new_empty(0)
    options = {"scale": scale, "window_size_left": window - 1 if window else -1, "window_size_right": 0}
    of_query, of_key, of_value = _flash_backward(*tensors, *lengths, 0.0, not window, no_dropout, unused, **options)
    return of_query, of_key, of_value


def attend_to_slots(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    scale: float | None,
    window: int | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Put each row's new key and value after the `lengths` that its slot holds, and attend to them all.

    The new tensors are [rows, heads, 1, width], the slots are contiguous [rows, heads, tokens, width], and the result
    is [rows, 1, heads, width]. A row's keys are divided among several programs, so that few rows still fill the device.
    With a window, a slot is a ring: a token's place is its position modulo the slot's tokens.
    """
    rows, heads, _, key_width = query.shape
    _, key_heads, slot_tokens, value_width = values.shape
    group = heads // key_heads
    parts = max(1, min(_MOST_PARTS, _PROGRAMS // (rows * key_heads)))
    sums = query.new_empty((rows * heads, parts, value_width), dtype=torch.float32)
    peaks, totals = (query.new_empty((rows * heads, parts), dtype=torch.float32) for _ in range(2))
    output = query.new_empty((rows, 1, heads, value_width))
    _programs().attend_to_part[rows * key_heads, parts](
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        keys,
        values,
        lengths.contiguous(),
        sums,
        peaks,
        totals,
        key_width**-0.5 if scale is None else float(scale),
        slot_tokens,
        parts,
        WINDOW=window or 0,
        CAP=float(cap or 0),
        KEY_HEADS=key_heads,
        GROUP=group,
        KEY_WIDTH=key_width,
        VALUE_WIDTH=value_width,
        GROUP_BLOCK=_block_for(group),
        KEY_BLOCK=_block_for(key_width),
        VALUE_BLOCK=_block_for(value_width),
        TOKEN_BLOCK=64 if key_width * key.itemsize <= 256 else 16,  # so that the blocks fit in shared memory
        num_stages=2,
    )
    _programs().join_parts[(rows * heads,)](
        sums,
        peaks,
        totals,
        peaks if sinks is None else sinks.contiguous(),
        output,
        parts,
        SINKS=0 if sinks is None else heads,
        WIDTH=value_width,
        PART_BLOCK=_MOST_PARTS,
        WIDTH_BLOCK=_block_for(value_width),
    )
    return output


def summarise_logits(logits: Tensor, allowed: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """In one pass, the log-sum-exp and the entropy of each row of `logits / temperature`.

    The logits are contiguous. `allowed` has a byte for each id, and those with 0 are left out.
    """
    normalisers, entropies = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
    _programs().summarise_logits[(len(logits),)](
        logits,
        allowed,
        normalisers,
        entropies,
        logits.shape[1],
        1 / temperature,
        BLOCK=_LOGITS_A_BLOCK,
        num_warps=8,
    )
    return normalisers, entropies


def gradient_of_logits(
    logits: Tensor,
    allowed: Tensor,
    temperature: float,
    targets: Tensor,
    summary: tuple[Tensor, Tensor],
    gradients: tuple[Tensor, Tensor],
) -> Tensor:
    """In one pass, from `summarise_logits` and the gradients of the targets' log-probabilities and of the entropies."""
    result = torch.empty_like(logits)
    _programs().gradient_of_logits[len(logits), -(-logits.shape[1] // _LOGITS_A_BLOCK)](
        logits,
        allowed,
        *(each.contiguous() for each in (targets, *summary, *gradients)),
        result,
        logits.shape[1],
        1 / temperature,
        BLOCK=_LOGITS_A_BLOCK,
        num_warps=8,
    )
    return result


def _block_for(size: int) -> int:
    """Triton's blocks are powers of two, and its matrix product takes none under 16."""
    return max(16, 1 << (size - 1).bit_length())


def _programs() -> Any:
    """Triton comes only with torch's CUDA builds."""
    from shardwise.weights.device import triton_programs

    return triton_programs
