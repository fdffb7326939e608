"""The built-in engine: transformers' forward pass, in a decoding loop of our own.

A prompt is read once for all its samples, and a finished row leaves the batch.
"""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from shardwise.data.rollout import Request, Rollout, Sampling, StopReason
from shardwise.errors import RunError
from shardwise.generator.sampling import draw
from shardwise.rl.distribution import log_distribution

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_TOKENS_OF_CONTEXT = 4  # how a token decodes can depend on those before it

log = logging.getLogger(__name__)


@dataclass
class _Sequence:
    prompt: tuple[int, ...]
    stream: np.random.Generator
    response: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stop_reason: StopReason | None = None


class BuiltinEngine:
    def __init__(self, model: Any, most_rows: int, decode: Callable[[Sequence[int]], str]) -> None:
        self._model, self._most_rows, self._decode = model, most_rows, decode
        self._accepted = inspect.signature(model.forward).parameters.keys()
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepted), None)
        if self._cache_name is None:
            log.warning(
                "%s has no cache that we can use, so each token reads its whole row again", type(model).__name__
            )

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], sampling: Sampling, version: int) -> list[list[Rollout]]:
        groups = [[_Sequence(each.prompt, np.random.default_rng(seed)) for seed in each.seeds] for each in requests]
        for batch in self._batches([sequence for group in groups for sequence in group]):
            self._run(batch, sampling)
        return [[_record(sequence, sampling, version) for sequence in group] for group in groups]

    def _batches(self, sequences: list[_Sequence]) -> Iterator[list[_Sequence]]:
        """Alike lengths together. A model that takes no positions cannot be padded, so it gets equal lengths."""
        pads = "position_ids" in self._accepted
        batch: list[_Sequence] = []
        for sequence in sorted(sequences, key=lambda sequence: len(sequence.prompt)):
            if batch and (len(batch) == self._most_rows or not (pads or len(sequence.prompt) == len(batch[0].prompt))):
                yield batch
                batch = []
            batch.append(sequence)
        if batch:
            yield batch

    def _run(self, active: list[_Sequence], sampling: Sampling) -> None:
        on = self._model.device
        prompts = {prompt: row for row, prompt in enumerate(dict.fromkeys(sequence.prompt for sequence in active))}
        width = max(map(len, prompts))
        tokens = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts], device=on)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=on)
        logits, cache = self._forward(tokens, mask, None)
        kept = [prompts[sequence.prompt] for sequence in active]  # for each active sequence, its row in the cache
        logits = logits[kept]
        while True:
            chosen = self._extend(active, logits, sampling)
            going = [index for index, sequence in enumerate(active) if not sequence.stop_reason]
            if not going:
                return
            kept, active = [kept[index] for index in going], [active[index] for index in going]
            if kept != list(range(len(mask))):
                rows = torch.tensor(kept, device=on)
                tokens, mask, kept = tokens[rows], mask[rows], list(range(len(kept)))
                if cache is not None:
                    cache.reorder_cache(rows)
            tokens = chosen[going, None] if cache is not None else torch.cat([tokens, chosen[going, None]], 1)
            mask = pad(mask, (0, 1), value=1)
            logits, cache = self._forward(tokens, mask, cache)

    def _forward(self, tokens: torch.Tensor, mask: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        arguments: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in self._accepted else {}
        if "position_ids" in self._accepted:
            arguments |= {
                "attention_mask": mask,
                "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :],
            }
        if self._cache_name:
            arguments |= {self._cache_name: cache, "use_cache": True}
        output = self._model(input_ids=tokens, **arguments)
        return output.logits[:, -1], output.get(self._cache_name)

    def _extend(self, active: list[_Sequence], logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
        logprobs = log_distribution(logits, sampling.temperature, sampling.vocabulary)
        chosen = draw(logprobs, [each.stream for each in active]) if sampling.temperature else logprobs.argmax(1)
        picked = logprobs.gather(1, chosen[:, None])[:, 0]
        if not picked.isfinite().all():
            raise RunError("the model's logits are not finite")
        for sequence, token, logprob in zip(active, chosen.tolist(), picked.tolist(), strict=True):
            sequence.response.append(token)
            sequence.logprobs.append(logprob)
            sequence.stop_reason = self._stop_reason(sequence.response, sampling)
        return chosen

    def _stop_reason(self, response: list[int], sampling: Sampling) -> StopReason | None:
        if response[-1] in sampling.eos_ids:
            return "eos"
        if sampling.stop:
            reach = max(len(stop.encode()) for stop in sampling.stop) + _TOKENS_OF_CONTEXT
            tail = self._decode(response[-reach:])
            if any(stop in tail for stop in sampling.stop):
                return "stop"
        return "length" if len(response) == sampling.max_new_tokens else None


def _record(sequence: _Sequence, sampling: Sampling, version: int) -> Rollout:
    assert sequence.stop_reason
    response, mask = tuple(sequence.response), (True,) * len(sequence.response)
    return Rollout(sequence.prompt, response, tuple(sequence.logprobs), mask, sequence.stop_reason, sampling, version)
