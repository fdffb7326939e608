"""Two ways to keep a batch's keys and values: in slots of our own, or in the model's cache with padding."""

import inspect
import logging
from collections.abc import Sequence
from itertools import count
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from shardwise.data.packing import Line, pack
from shardwise.data.rollout import Request
from shardwise.errors import InputError
from shardwise.model import packed
from shardwise.model.attention import RowAttention
from shardwise.model.vision import Vision

_PREFILL_TOKENS = 8192
_GROWTH = 64  # tokens by which the slots get longer, at least
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")

log = logging.getLogger(__name__)


class Decoder(Protocol):
    """Holds rows. `admit` and `advance` return the logits of each one's next token."""

    def takes(self, joining: Sequence[Request], request: Request) -> bool:
        """Whether `request` can be admitted now, together with those."""

    def admit(self, requests: Sequence[Request]) -> Tensor:
        """A new last row for each."""

    def keep(self, rows: list[int]) -> list[int]:
        """Drop the other rows. Returns these in the order that they now have."""

    def advance(self, tokens: Tensor) -> Tensor: ...


class SlotDecoder:
    """For a model that takes packed rows. Every row has its own length, so rows can join at any time."""

    def __init__(self, model: Any, vision: Vision) -> None:
        self._model, self._vision, self._on = model, vision, model.device
        self._slots: list[Tensor] = []  # keys, then values, of each layer: [row, token, head, width]
        self._lengths: list[int] = []
        self._positions: list[int] = []  # of each row's next token, which an image moves

    def takes(self, joining: Sequence[Request], request: Request) -> bool:
        return not joining or sum(map(len, {each.prompt for each in (*joining, request)})) <= _PREFILL_TOKENS

    def admit(self, requests: Sequence[Request]) -> Tensor:
        distinct = {id(each): each for each in requests}
        keys = {identity: each.image_keys for identity, each in distinct.items()}
        images = {key: data for at, each in distinct.items() for key, data in zip(keys[at], each.images, strict=True)}
        row = pack([Line(keys[id(each)], each.prompt, len(each.prompt)) for each in requests])
        inputs, following = packed.inputs_for(self._model, row, self._on, self._vision, images)
        first, attention, slots = len(self._lengths), RowAttention(row, self._on), count()
        self._lengths += map(len, row.paths)
        self._positions += following
        places = [(np.full(len(path), at), np.arange(len(path)), path) for at, path in enumerate(row.paths, first)]
        rows, tokens, sources = torch.from_numpy(np.concatenate(places, axis=1)).to(self._on)

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            for new in (key, value):
                self._slot(next(slots), new)[rows, tokens] = new[0].transpose(0, 1)[sources]
            return attention(query, key, value, scale)

        ends, which = np.unique([path[-1] for path in row.paths], return_inverse=True)
        with packed.logits_only_at(self._model, torch.from_numpy(ends).to(self._on)):
            logits: Tensor = self._model(**inputs, **packed.attending(attend)).logits
        return logits[0, which.tolist()]

    def keep(self, rows: list[int]) -> list[int]:
        """The last rows move into the gaps, so the others are not copied."""
        gaps, last = sorted(set(range(len(rows))) - set(rows)), [row for row in rows if row >= len(rows)]
        order = list(range(len(rows)))
        for gap, row in zip(gaps, last, strict=True):
            order[gap] = row
        if gaps:
            used = max(self._lengths[row] for row in last)
            into, origin = torch.tensor([gaps, last], device=self._on)
            for slot in self._slots:
                slot[into, :used] = slot[origin, :used]
        self._lengths, self._positions = ([each[row] for row in order] for each in (self._lengths, self._positions))
        return order

    def advance(self, tokens: Tensor) -> Tensor:
        places, positions = torch.tensor([self._lengths, self._positions], device=self._on)
        self._lengths, self._positions = ([at + 1 for at in each] for each in (self._lengths, self._positions))
        rows, used, slots = torch.arange(len(tokens), device=self._on), max(self._lengths), count()
        visible = (torch.arange(used, device=self._on) <= places[:, None])[:, None, None]

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            kept = []
            for new in (key, value):
                slot = self._slot(next(slots), new)
                slot[rows, places] = new[:, :, 0]
                kept.append(slot[: len(rows), :used].transpose(1, 2))
            # The heads that share their keys go through the kernel as one head's queries.
            grouped = query.reshape(len(rows), key.shape[1], -1, query.shape[3])
            output = scaled_dot_product_attention(grouped, kept[0], kept[1], visible, scale=scale)
            return output.reshape(len(rows), 1, query.shape[1], -1)

        inputs = {"input_ids": tokens[:, None], "position_ids": positions[:, None]}
        logits: Tensor = self._model(**inputs, **packed.attending(attend)).logits
        return logits[:, 0]

    def _slot(self, at: int, like: Tensor) -> Tensor:
        """With room for every row as it is now."""
        if at == len(self._slots):
            self._slots.append(like.new_zeros(0, 0, like.shape[1], like.shape[3]))
        slot = self._slots[at]
        more_rows, more_tokens = len(self._lengths) - len(slot), max(self._lengths) - slot.shape[1]
        if more_rows > 0 or more_tokens > 0:
            more_tokens = more_tokens + max(_GROWTH, slot.shape[1] // 4) if more_tokens > 0 else 0
            self._slots[at] = pad(slot, (0, 0, 0, 0, 0, more_tokens, 0, max(more_rows, 0)))
        return self._slots[at]


class PaddedDecoder:
    """For any model. Rows are padded on the left and move in step, so a batch starts only when the last has ended."""

    def __init__(self, model: Any) -> None:
        self._model, self._accepted = model, inspect.signature(model.forward).parameters.keys()
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepted), None)
        if self._cache_name is None:
            log.warning("this model has no cache that we can use, so each token reads its whole row again")
        self._rows: list[int] = []  # for each row, where it is in the cache, which has a prompt once at first
        self._cache: Any = None

    def takes(self, joining: Sequence[Request], request: Request) -> bool:
        """A model that takes no positions cannot be padded, so it gets equal lengths."""
        fits = not joining or "position_ids" in self._accepted or len(joining[0].prompt) == len(request.prompt)
        return fits and not self._rows

    def admit(self, requests: Sequence[Request]) -> Tensor:
        if any(request.images for request in requests):
            raise InputError("images need packed sequences, which this model cannot take")
        prompts = {prompt: row for row, prompt in enumerate(dict.fromkeys(each.prompt for each in requests))}
        width, on = max(map(len, prompts)), self._model.device
        self._tokens = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts], device=on)
        self._mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=on)
        self._rows, self._cache = [prompts[each.prompt] for each in requests], None
        return self._forward()[self._rows]

    def keep(self, rows: list[int]) -> list[int]:
        self._rows = [self._rows[row] for row in rows]
        return rows

    def advance(self, tokens: Tensor) -> Tensor:
        if self._rows != list(range(len(self._mask))):
            rows, self._rows = torch.tensor(self._rows, device=tokens.device), list(range(len(self._rows)))
            self._tokens, self._mask = self._tokens[rows], self._mask[rows]
            if self._cache is not None:
                self._cache.reorder_cache(rows)
        self._tokens = tokens[:, None] if self._cache is not None else torch.cat([self._tokens, tokens[:, None]], 1)
        self._mask = pad(self._mask, (0, 1), value=1)
        return self._forward()

    def _forward(self) -> Tensor:
        arguments: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in self._accepted else {}
        if "position_ids" in self._accepted:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -self._tokens.shape[1] :]
            arguments |= {"attention_mask": self._mask, "position_ids": positions}
        if self._cache_name:
            arguments |= {self._cache_name: self._cache, "use_cache": True}
        output = self._model(input_ids=self._tokens, **arguments)
        self._cache = output.get(self._cache_name)
        logits: Tensor = output.logits[:, -1]
        return logits
