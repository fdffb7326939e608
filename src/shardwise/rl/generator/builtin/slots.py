"""Keys and values at fixed addresses, a slot for each row, and attention over them."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import count, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from shardwise.rl.model import packed
from shardwise.weights.device import kernels, shortcuts

_CLEARED_AT_ONCE = 64  # tokens


class Heads(NamedTuple):
    """What one layer's attention is given for a token."""

    queries: int
    keys: int
    key_width: int
    value_width: int
    dtype: torch.dtype

    @property
    def bytes_a_token(self) -> int:
        return self.keys * (self.key_width + self.value_width) * self.dtype.itemsize


def heads_of(model: Any, on: torch.device) -> list[Heads]:
    """For each layer of a model that takes packed rows. A forward pass tells, where a config may not."""
    layers = []

    def note(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        layers.append(Heads(query.shape[1], key.shape[1], key.shape[3], value.shape[3], key.dtype))
        return query.new_zeros(1, 1, query.shape[1], value.shape[3])

    zero = torch.zeros(1, 1, dtype=torch.int64, device=on)
    with torch.no_grad():
        model(input_ids=zero, position_ids=zero, **packed.attending(note))
    return layers


class Slots:
    """Each layer's keys and values, as [rows, heads, tokens, width]."""

    def __init__(self, layers: Sequence[Heads], rows: int, tokens: int, on: torch.device) -> None:
        self.rows, self.tokens, self._cleared = rows, tokens, 0
        kinds = [(each.keys, width, each.dtype) for each in layers for width in (each.key_width, each.value_width)]
        # Those of one shape are one tensor, so that a row moves in one copy.
        stacks = {
            (heads, width, dtype): torch.empty(depth, rows, heads, tokens, width, dtype=dtype, device=on)
            for (heads, width, dtype), depth in Counter(kinds).items()
        }
        self._stacks = list(stacks.values())
        places = {kind: zip(repeat(at), count()) for at, kind in enumerate(stacks)}
        self._places = [next(places[kind]) for kind in kinds]
        self.layers = self.by_layer(self._stacks)

    def by_layer(self, stacks: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values, from tensors that are stacked as its own are."""
        tensors = [stacks[stack][place] for stack, place in self._places]
        return list(zip(tensors[::2], tensors[1::2], strict=True))

    @property
    def nbytes(self) -> int:
        return sum(stack.nbytes for stack in self._stacks)

    def forget(self) -> None:
        self._cleared = 0

    def clear_up_to(self, tokens: int) -> None:
        """Before that many are used: a mask does not hide a NaN. On a CPU the rest then takes no memory."""
        if tokens > self._cleared:
            end = min(self.tokens, tokens + _CLEARED_AT_ONCE)
            for stack in self._stacks:
                stack[:, :, :, self._cleared : end].zero_()
            self._cleared = end

    def read(self, row: int, tokens: int) -> list[Tensor]:
        """A copy of a row's first tokens, as stacks of [heads, tokens, width]."""
        return [stack[:, row, :, :tokens].clone(memory_format=torch.contiguous_format) for stack in self._stacks]

    def move(self, row: int, into: int, tokens: int) -> None:
        for stack in self._stacks:
            stack[:, into, :, :tokens].copy_(stack[:, row, :, :tokens])


class MaskedAttention:
    """The plain twin of `kernels.attend_to_slots`, for one step: all rows read `reach` tokens, under a mask."""

    def __init__(self, lengths: Tensor, reach: int) -> None:
        self._lengths, self._reach = lengths, reach
        self._rows = torch.arange(len(lengths), device=lengths.device)
        self._visible = (torch.arange(reach, device=lengths.device) <= lengths[:, None])[:, None, None]

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, scale: float | None
    ) -> Tensor:
        rows = len(query)
        keys[self._rows, :, self._lengths] = key[:, :, 0]
        values[self._rows, :, self._lengths] = value[:, :, 0]
        # The heads that share their keys go through the kernel as one head's queries.
        grouped = query.reshape(rows, key.shape[1], -1, query.shape[3])
        keys, values = keys[:rows, :, : self._reach], values[:rows, :, : self._reach]
        output = scaled_dot_product_attention(grouped, keys, values, self._visible, scale=scale)
        return output.reshape(rows, 1, query.shape[1], -1)


def has_kernel(layers: Sequence[Heads], on: torch.device) -> bool:
    """Whether this device has `kernels.attend_to_slots`, and it passes a trial with these layers' shapes."""
    return kernels.available(on) and all(
        shortcuts.passes(
            "the attention kernel for decoding",
            partial(_try_attention, heads, on, kernel=True),
            partial(_try_attention, heads, on, kernel=False),
            shortcuts.rounding(heads.dtype),
        )
        for heads in dict.fromkeys(layers)
    )


def _try_attention(heads: Heads, on: torch.device, *, kernel: bool) -> list[Tensor]:
    """Each row's output, and what it left in the slots. The longest has several blocks for each of its programs."""
    lengths, tokens = torch.tensor([0, 1, 64, 131, 1099], device=on), 1100
    rows, widths = len(lengths), (heads.key_width, heads.value_width)
    shapes = [(rows, heads.queries, 1, heads.key_width)]
    shapes += [(rows, heads.keys, length, width) for length in (1, tokens) for width in widths]
    query, key, value, keys, values = shortcuts.random_tensors(shapes, on, heads.dtype)
    scale = 1.5 * heads.key_width**-0.5
    if kernel:
        output = kernels.attend_to_slots(query, key, value, keys, values, lengths, scale)
    else:
        output = MaskedAttention(lengths, tokens)(query, key, value, keys, values, scale)
    every_row = torch.arange(rows, device=on)
    return [*output, keys[every_row, :, lengths], values[every_row, :, lengths]]
