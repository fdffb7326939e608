"""The decoder for any model. It keeps the model's own cache, with the rows padded on the left."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from shardwise.errors import InputError
from shardwise.rl.generator.builtin.sampling import DrawRules, Start, streams_for
from shardwise.rl.generator.builtin.scheduler import Reading, Room
from shardwise.rl.model import packed
from shardwise.rl.model.rotary import Rotary, regimes_of
from shardwise.weights import device

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")

log = logging.getLogger(__name__)


class PaddedDecoder:
    """Rows move in step, so a batch starts only when the last has ended."""

    # These three have an entry for each row of the cache, and the next three for each of `_rows`.
    _tokens: Tensor  # that the next forward pass reads
    _mask: Tensor
    _regimes: NDArray[np.int64]
    _last: Tensor
    _streams: Tensor
    _kinds: list[int]  # the numbers of their rules

    def __init__(self, model: Any, rotary: Rotary) -> None:
        self._model, self._on, self.rotary = model, model.device, rotary
        self._accepted = inspect.signature(model.forward).parameters.keys()
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepted), None)
        if self._cache_name is None:
            log.warning("this model has no cache that we can use, so each token reads its whole row again")
        self._rows: list[int] = []  # for each row, where it is in the cache, which has a prompt once at first
        self._cache: Any = None
        self._rules = DrawRules()
        self.readings: list[Reading] = []
        self._gives_positions = "position_ids" in self._accepted
        if self._gives_positions:
            self._gives_positions = self._try_padding()
        self._longest_padded = packed.first_place_that_counts(model) if self._gives_positions else 0

    def begin(self, room: Room, *, growing: bool = False) -> int:
        self.release()
        return room.most_rows

    def is_too_small_for(self, room: Room) -> bool:
        return False

    def takes(self, joining: list[Start], start: Start) -> bool:
        """Where padding would change the logits, it takes equal lengths."""
        if self._rows:
            return False
        lengths = {len(each.tokens) for each in (*joining, start)}
        new_tokens = max(each.request.sampling.max_new_tokens for each in (*joining, start))
        return len(lengths) == 1 or max(lengths) + new_tokens <= self._longest_padded

    def admit(self, starts: list[Start]) -> Tensor:
        if any(start.request.images for start in starts):
            raise InputError("images need packed sequences, which this model cannot take")
        tokens = [tuple(start.tokens.tolist()) for start in starts]
        prompts = {prompt: row for row, prompt in enumerate(dict.fromkeys(tokens))}
        self._rows = [prompts[each] for each in tokens]
        logits = self._read_prompts(list(prompts)).index_select(0, self._upload(self._rows))
        ends = [(row + 1) * self._tokens.shape[1] for row in self._rows]
        self.readings = [Reading(np.arange(end - len(each), end)) for end, each in zip(ends, tokens, strict=True)]
        self._streams = device.upload(streams_for(starts, logits), self._on)
        self._kinds = [self._rules.number(start.request.sampling) for start in starts]
        return self._choose(logits)

    def advance(self) -> Tensor:
        if self._rows != list(range(len(self._mask))):
            rows = self._upload(self._rows)
            self._tokens, self._mask = self._tokens[rows], self._mask[rows]
            self._regimes = self._regimes[self._rows]
            if self._cache is not None:
                self._cache.reorder_cache(rows)
            self._rows = list(range(len(self._rows)))
        return self._choose(self._feed(self._last))

    def remember(self, row: int, start: Start) -> None:
        """A model's own cache cannot be cut at any token, so every turn is read whole."""

    def keep(self, rows: list[int]) -> list[int]:
        self._rows = [self._rows[row] for row in rows]
        self._kinds = [self._kinds[row] for row in rows]
        kept = self._upload(rows)
        self._last, self._streams = self._last[kept], self._streams[:, kept]
        return rows

    def end(self) -> None:
        self.release()

    def forget(self) -> None:
        """It remembers nothing."""

    def release(self) -> None:
        self._rows, self._cache = [], None

    def _choose(self, logits: Tensor) -> Tensor:
        drawn = self._rules.choose(logits, self._streams, self._upload(self._kinds), set(self._kinds))
        self._last = drawn[0].long()
        return drawn

    def _read_prompts(self, prompts: Sequence[tuple[int, ...]]) -> Tensor:
        width = max(map(len, prompts))
        self._tokens = self._upload([(0,) * (width - len(prompt)) + prompt for prompt in prompts])
        self._mask = self._upload([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        self._regimes = np.array([[self.rotary.regime(len(prompt))] for prompt in prompts])
        self._cache = None
        return self._forward()

    def _feed(self, tokens: Tensor) -> Tensor:
        self._tokens = tokens[:, None] if self._cache is not None else torch.cat([self._tokens, tokens[:, None]], 1)
        self._mask = pad(self._mask, (0, 1), value=1)
        return self._forward()

    def _forward(self) -> Tensor:
        arguments: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in self._accepted else {}
        if self._gives_positions:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -self._tokens.shape[1] :]
            arguments |= {"attention_mask": self._mask, "position_ids": positions}
        if self._cache_name:
            arguments |= {self._cache_name: self._cache, "use_cache": True}
        self.rotary.regimes = regimes_of(self._regimes, self._on)
        output = self._model(input_ids=self._tokens, **arguments)
        self._cache = output.get(self._cache_name)
        logits: Tensor = output.logits[:, -1]
        return logits

    def _upload(self, numbers: Sequence[Any]) -> Tensor:
        return device.upload(torch.tensor(numbers, dtype=torch.int64), self._on)

    @torch.inference_mode()
    def _try_padding(self) -> bool:
        """Whether prompts keep their logits beside a longer one. A model may read the padding, or not count from 0."""
        short, long = [(8 + at, 29 - at) for at in range(8)], tuple(range(8, 15))
        alone = self._model(input_ids=self._upload(short), use_cache=False).logits[:, -1]
        beside = self._read_prompts([*short, long])[: len(short)]
        self.release()
        if packed.same_logits(beside, alone, self._model.dtype):
            return True
        log.info("padding changes this model's logits, so only prompts of equal length share a batch")
        return False
