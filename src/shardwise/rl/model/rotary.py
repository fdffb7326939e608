"""Rotary embeddings whose frequencies depend on the length of the sequence: LongRoPE and dynamic NTK.

transformers chooses them by the largest position in the batch, and dynamic NTK also by the batches before it. Here each
token gets those of its own sequence. Lengths with equal frequencies form a regime, which is named by one of them.
"""

import copy
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.weights import device


class Regimes(NamedTuple):
    """Those of one forward pass."""

    present: Sequence[int]
    of_tokens: Tensor | None = None  # broadcasts to [rows, tokens]; not needed if only one is present


class Rotary:
    """Takes over such embeddings in a model, which must have its buffers. It leaves any other model as it is."""

    def __init__(self, model: Any) -> None:
        self._limits: set[int] = set()  # lengths after which the frequencies change
        self._grows_after = sys.maxsize  # from here on they change with every token
        for module in model.modules():
            if limits := _limits_of(module):
                self._limits |= {limit for limit, _ in limits}
                self._grows_after = min([self._grows_after, *(limit for limit, grows in limits if grows)])
                module.forward = partial(self._embed, module, {})
        self.regimes = Regimes([self.regime(1)])  # set it before each forward pass

    def regime(self, length: int) -> int:
        """That of a sequence of `length` tokens; 0 for a model with fixed frequencies."""
        if not self._limits:
            return 0
        if length > self._grows_after:
            return length
        return min((limit for limit in self._limits if length <= limit), default=max(self._limits) + 1)

    def longest_alike(self, length: int) -> int:
        """The greatest length in the same regime."""
        if length > self._grows_after:
            return length
        return min((limit for limit in self._limits if length <= limit), default=sys.maxsize)

    def lasting_regimes(self) -> list[int]:
        """Those in which a sequence can grow by a token."""
        lengths = [1, *(limit + 1 for limit in self._limits if limit < self._grows_after)]
        return sorted(set(map(self.regime, lengths)))

    def _embed(
        self, module: Any, copies: dict[Any, Any], x: Tensor, position_ids: Tensor, *more: Any, **named: Any
    ) -> Any:
        """The embedding's forward pass: one for each regime, by a copy that is fixed to it."""
        present, of_tokens = self.regimes
        chosen: list[Tensor] = []
        for regime in present:
            # Some modules also look at the largest position themselves, so it is made one of this regime.
            largest = torch.full_like(position_ids[..., :1], regime - 1)
            positions = torch.cat([position_ids.clamp(max=self.longest_alike(regime) - 1), largest], -1)
            key = (regime, *more, *named.values())
            if key not in copies:
                copies[key] = _fixed_copy(module, x, largest, *more, **named)
            output = copies[key].forward(x, positions, *more, **named)
            parts = [each[..., :-1, :] for each in (output if isinstance(output, tuple) else [output])]
            if chosen and of_tokens is not None:
                inside = (of_tokens == regime)[..., None]
                parts = [torch.where(inside, new, old) for new, old in zip(parts, chosen, strict=True)]
            chosen = parts
        return tuple(chosen) if isinstance(output, tuple) else chosen[0]


def regimes_of(tokens: Any, on: torch.device) -> Regimes:
    """From the regime of each token or row, in an array on the host that broadcasts to [rows, tokens]."""
    present = np.unique(tokens).tolist()
    return Regimes(present, device.upload(torch.tensor(tokens), on) if len(present) > 1 else None)


def _limits_of(module: Any) -> list[tuple[int, bool]]:
    """Each length after which a module's frequencies change, and whether they then go on changing."""
    kinds = getattr(module, "rope_type", None)
    limits = []
    for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        if kind == "longrope":
            parameters = module.config.rope_parameters[layer_type] if layer_type else module.config.rope_parameters
            limits.append((parameters["original_max_position_embeddings"], False))
        elif isinstance(kind, str) and "dynamic" in kind:
            limits.append((module.original_max_seq_len, True))
    return limits


def _fixed_copy(module: Any, *arguments: Any, **named: Any) -> Any:
    """A copy that keeps the frequencies which transformers chooses for these arguments."""
    fixed = copy.copy(module)
    del fixed.forward
    fixed._buffers = {name: buffer.clone() for name, buffer in module._buffers.items()}
    fixed.forward(*arguments, **named)
    fixed.rope_type = dict.fromkeys(module.rope_type, "default") if isinstance(module.rope_type, dict) else "default"
    return fixed
