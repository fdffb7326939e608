"""Keys and values at fixed addresses, a slot for each row, and attention over them."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import count, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from shardwise.rl.generator.builtin.prefixes import Known
from shardwise.rl.model import packed
from shardwise.rl.model.attention_rule import AttentionRule
from shardwise.rl.model.delta_net import DeltaInputs, DeltaShape
from shardwise.rl.records.packing import Row
from shardwise.weights import device
from shardwise.weights.device import kernels, shortcuts

_CLEARED_AT_ONCE = 64  # tokens
_LONGEST_WINDOW_TRIED = 8192  # some configs name their whole context
SPARE_TOKENS = 8  # that a ring holds beyond its window, so that it still has the window of so many tokens ago


class Heads(NamedTuple):
    """What one layer's attention is given for a token."""

    queries: int
    keys: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    window: int | None = None
    cap: float | None = None
    has_sinks: bool = False

    def bytes_for(self, tokens: int) -> int:
        """Of a slot for a sequence of that length."""
        return _held(tokens, self.window) * self.keys * (self.key_width + self.value_width) * self.dtype.itemsize


def layers_of(model: Any, on: torch.device) -> tuple[list[Heads], list[DeltaShape]]:
    """Those that attend and the recurrent ones, of a model that takes packed rows. A pass tells, a config may not."""
    attending, recurrent = [], []

    def attend(query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        sizes = query.shape[1], key.shape[1], key.shape[3], value.shape[3]
        attending.append(Heads(*sizes, key.dtype, rule.window, rule.cap, rule.sinks is not None))
        return query.new_zeros(1, 1, query.shape[1], value.shape[3])

    def recur(inputs: DeltaInputs) -> Tensor:
        recurrent.append(inputs.shape)
        return inputs.value

    zero = torch.zeros(1, 1, dtype=torch.int64, device=on)
    with torch.no_grad():
        model(input_ids=zero, position_ids=zero, **packed.attending(attend, recur))
    return attending, recurrent


class Slots:
    """Each layer's keys and values, as [rows, heads, tokens, width].

    A layer with a window has rings: a token's place is its position modulo the ring's length.
    """

    def __init__(self, layers: Sequence[Heads], rows: int, tokens: int, on: torch.device) -> None:
        self.rows, self.tokens, self._cleared, self._on = rows, tokens, 0, on
        self._windows = {each.window for each in layers}
        kinds = [
            (each.keys, each.window, width, each.dtype)
            for each in layers
            for width in (each.key_width, each.value_width)
        ]
        # Those of one shape are one tensor, so that a row moves in one copy.
        stacks = {
            (heads, window, width, dtype): device.partly_used(
                (depth, rows, heads, _held(tokens, window), width), dtype, on
            )
            for (heads, window, width, dtype), depth in Counter(kinds).items()
        }
        self._stacks = list(stacks.values())
        places = {kind: zip(repeat(at), count()) for at, kind in enumerate(stacks)}
        self._places = [next(places[kind]) for kind in kinds]
        self.layers = self._by_layer(self._stacks)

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
        """A copy of a row's first tokens, or of its whole ring, as stacks of [heads, tokens, width]."""
        return [stack[:, row, :, :tokens].clone(memory_format=torch.contiguous_format) for stack in self._stacks]

    def move(self, row: int, into: int, tokens: int) -> None:
        for stack in self._stacks:
            stack[:, into, :, :tokens].copy_(stack[:, row, :, :tokens])

    def reading(self, attention: packed.Attend, row: Row, known: Sequence[Known], first: int) -> packed.Attend:
        """For one pass over a row that follows these starts. It fills the slots from `first` on with the lines."""
        places = {window: self._places_of_lines(row, first, window) for window in self._windows}
        unrolled = {window: self._unrolling(known, window) for window in self._windows if window and known}
        parts = [[stack[:, :, : each.length] for stack in each.memory.layers] for each in known]
        earlier = iter(self._by_layer([torch.cat(stacks, 2) for stacks in zip(*parts, strict=True)]) if known else ())
        layers = iter(self.layers)

        def attend(query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
            if known:
                old_key, old_value = next(earlier)
                if rule.window:
                    old_key, old_value = (each.index_select(1, unrolled[rule.window]) for each in (old_key, old_value))
                key, value = torch.cat([old_key[None], key], 2), torch.cat([old_value[None], value], 2)
            rows, tokens, sources = places[rule.window]
            for slot, new in zip(next(layers), (key, value), strict=True):
                slot[rows, :, tokens] = new[0].transpose(0, 1)[sources]
            return attention(query, key, value, rule)

        return attend

    def stepping(self, lengths: Tensor, reach: int | None) -> packed.Attend:
        """For one step of the first rows: under a mask over `reach` tokens, or without that by the kernel."""
        layers, masked = iter(self.layers), MaskedAttention(lengths, reach) if reach else None

        def attend(query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
            keys, values = next(layers)
            if masked:
                return masked(query, key, value, keys, values, rule)
            return kernels.attend_to_slots(query, key, value, keys, values, lengths, *rule)

        return attend

    def _by_layer(self, stacks: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values, from tensors that are stacked as its own are."""
        tensors = [stacks[stack][place] for stack, place in self._places]
        return list(zip(tensors[::2], tensors[1::2], strict=True))

    def _places_of_lines(self, row: Row, first: int, window: int | None) -> Tensor:
        """For each token that a slot is to hold: the slot, its place there, and its place in the row."""
        held, places = _held(self.tokens, window), []
        for slot, path in enumerate(row.paths, first):
            positions = np.arange(len(path))[-held:]
            places.append((np.full(len(positions), slot), positions % held, path[positions]))
        return device.upload(torch.from_numpy(np.concatenate(places, axis=1)), self._on)

    def _unrolling(self, known: Sequence[Known], window: int) -> Tensor:
        """Where each known token is among the joined rings. For one that no window reaches any more, another is."""
        places, start = [], 0
        for each in known:
            held = _held(each.length, window)
            places.append(start + np.arange(each.length) % held)
            start += held
        return device.upload(torch.from_numpy(np.concatenate(places)), self._on)


class MaskedAttention:
    """The plain twin of `kernels.attend_to_slots`, for one step: all rows read `reach` tokens, under a mask."""

    def __init__(self, lengths: Tensor, reach: int) -> None:
        self._lengths, self._reach = lengths, reach
        self._rows = torch.arange(len(lengths), device=lengths.device)
        self._masks: dict[int | None, tuple[Tensor, Tensor]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, rule: AttentionRule
    ) -> Tensor:
        rows, (places, visible) = len(query), self._mask(rule.window, keys.shape[2])
        keys[self._rows, :, places] = key[:, :, 0]
        values[self._rows, :, places] = value[:, :, 0]
        # The heads that share their keys go through the kernel as one head's queries.
        grouped = query.reshape(rows, key.shape[1], -1, query.shape[3])
        keys, values = keys[:rows, :, : self._reach], values[:rows, :, : self._reach]
        if rule.cap is None and rule.sinks is None:
            output = scaled_dot_product_attention(grouped, keys, values, visible, scale=rule.scale)
        else:
            scores = rule.capped((grouped @ keys.mT).float() * rule.scale_for(key.shape[3]))
            scores = scores.masked_fill(~visible, -torch.inf)
            normaliser = scores.logsumexp(-1, keepdim=True)
            if rule.sinks is not None:
                normaliser = torch.logaddexp(normaliser, rule.sinks.float().view(key.shape[1], -1, 1))
            output = (scores - normaliser).exp().to(values.dtype) @ values
        return output.reshape(rows, 1, query.shape[1], -1)

    def _mask(self, window: int | None, held: int) -> tuple[Tensor, Tensor]:
        """The place of each row's new token, and the places that it sees."""
        if window not in self._masks:
            lengths = self._lengths[:, None]
            ages = (lengths - torch.arange(min(self._reach, held), device=lengths.device)) % held
            visible = ages <= (lengths.clamp(max=window - 1) if window else lengths)
            self._masks[window] = self._lengths % held, visible[:, None, None]
        return self._masks[window]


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
    longest = 1099
    if heads.window and heads.window <= _LONGEST_WINDOW_TRIED:  # so that it has gone round its ring
        longest += heads.window
    lengths, tokens = torch.tensor([0, 1, 64, 131, longest], device=on), _held(longest + 1, heads.window)
    rows, widths = len(lengths), (heads.key_width, heads.value_width)
    shapes = [(rows, heads.queries, 1, heads.key_width)]
    shapes += [(rows, heads.keys, length, width) for length in (1, tokens) for width in widths]
    query, key, value, keys, values, sinks = shortcuts.random_tensors([*shapes, (heads.queries,)], on, heads.dtype)
    rule = AttentionRule(1.5 * heads.key_width**-0.5, heads.window, heads.cap, sinks if heads.has_sinks else None)
    if kernel:
        output = kernels.attend_to_slots(query, key, value, keys, values, lengths, *rule)
    else:
        output = MaskedAttention(lengths, tokens)(query, key, value, keys, values, rule)
    every_row, places = torch.arange(rows, device=on), lengths % tokens
    return [*output, keys[every_row, :, places], values[every_row, :, places]]


def _held(tokens: int, window: int | None) -> int:
    """How many of a sequence's tokens a layer's slot holds."""
    return min(tokens, window + SPARE_TOKENS) if window else tokens
