"""The decoding loop: a prompt is read once for its samples, a finished row leaves, and another takes its place."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from msgspec.structs import replace
from torch import Tensor

from shardwise.errors import RunError
from shardwise.rl.generator.builtin.sampling import Start
from shardwise.rl.generator.engine import Finished
from shardwise.rl.model.rotary import Rotary
from shardwise.rl.records.rollout import Request, Rollout, Sampling, StopReason

_TOKENS_OF_CONTEXT = 4  # how a token decodes can depend on those before it

Decode = Callable[[Sequence[int]], str]


class Decoder(Protocol):
    """Holds rows. `admit` and `advance` return what `sampling.choose` does, and neither waits for the device."""

    rotary: Rotary

    def begin(self, requests: Sequence[Request], sampling: Sampling, most_rows: int) -> int:
        """Drop any rows, and make room for these requests. Returns how many rows it can hold."""

    def takes(self, joining: Sequence[Request], request: Request) -> bool:
        """Whether `request` can be admitted now, together with those."""

    def admit(self, starts: Sequence[Start]) -> Tensor:
        """Give each a new last row, and its first token."""

    def advance(self) -> Tensor:
        """Give every row a token."""

    def keep(self, rows: list[int]) -> list[int]:
        """Drop the other rows. Returns these in the order that they now have."""

    def end(self) -> None:
        """Let go of what the next call will not need."""

    def release(self) -> None:
        """Let go of all memory, and of anything that knows where the weights are."""


@dataclass
class _Sequence:
    request: int
    seed: int
    response: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stop_reason: StopReason | None = None
    row_ends_at: int = 0  # the length of the response at which it must leave its row


@torch.inference_mode()
def sample(
    decoder: Decoder,
    requests: Sequence[Request],
    sampling: Sampling,
    version: int,
    most_rows: int,
    decode: Decode,
    tokens_a_read: int = 1,
) -> Iterator[Finished]:
    """Each request as it ends. The device takes up to `tokens_a_read` steps before the host looks at their tokens."""
    groups = [[_Sequence(at, seed) for seed in each.seeds] for at, each in enumerate(requests)]
    if not any(groups):
        return
    try:
        batch = _Batch(decoder, requests, sampling, decoder.begin(requests, sampling, most_rows), decode)
        batch.enqueue(groups)
        ended: list[int] = []
        while batch.waiting or batch.active:
            batch.launch(tokens_a_read)
            yield from ((at, _records(requests[at], groups[at], sampling, version)) for at in ended)
            touched = dict.fromkeys(each.request for each in batch.collect())
            ended = [at for at in touched if all(each.stop_reason for each in groups[at])]
    finally:
        decoder.end()
    yield from ((at, _records(requests[at], groups[at], sampling, version)) for at in ended)


class _Batch:
    """The host's side of a decoder's rows."""

    def __init__(
        self, decoder: Decoder, requests: Sequence[Request], sampling: Sampling, rows: int, decode: Decode
    ) -> None:
        self._decoder, self._requests, self._sampling, self._rows = decoder, requests, sampling, rows
        self._decode, self._eos_ids = decode, frozenset(sampling.eos_ids)
        self.waiting: deque[list[_Sequence]] = deque()
        self.active: list[_Sequence] = []
        self._launched: list[tuple[list[_Sequence], Tensor]] = []  # rows, and their [2, rows, steps]

    def enqueue(self, groups: list[list[_Sequence]]) -> None:
        """Alike lengths together. A group that is larger than the batch goes in parts."""
        for group in sorted(filter(None, groups), key=lambda group: len(self._requests[group[0].request].prompt)):
            self.waiting.extend(group[at : at + self._rows] for at in range(0, len(group), self._rows))

    def launch(self, most_steps: int) -> None:
        """Queue some steps for the rows that there are, and the prompts for which there is room."""
        if self.active:
            steps = min(most_steps, *(each.row_ends_at - len(each.response) for each in self.active))
            self._launched.append((self.active, torch.stack([self._decoder.advance() for _ in range(steps)], 2)))
        while joining := self._next_to_join():
            starts = [Start(self._so_far(each), each.seed, len(each.response)) for each in joining]
            for sequence, start in zip(joining, starts, strict=True):
                steps_alike = self._decoder.rotary.longest_alike(len(start.request.prompt)) - len(start.request.prompt)
                sequence.row_ends_at = min(self._sampling.max_new_tokens, start.drawn + 1 + steps_alike)
            self._launched.append((joining, self._decoder.admit(starts)[:, :, None]))
            self.active = self.active + joining

    def collect(self) -> list[_Sequence]:
        """Wait for what was launched, and free the rows that are done with. Returns the sequences that ended."""
        for sequences, drawn in self._launched:
            for sequence, tokens, logprobs in zip(sequences, *drawn.tolist(), strict=True):
                self._extend(sequence, list(map(int, tokens)), logprobs)
        self._launched = []
        ended, staying = [], []
        for row, sequence in enumerate(self.active):
            if sequence.stop_reason:
                ended.append(sequence)
            elif len(sequence.response) == sequence.row_ends_at:  # its keys are for other rotary frequencies now
                self.waiting.appendleft([sequence])
            else:
                staying.append(row)
        if len(staying) < len(self.active):
            self.active = [self.active[row] for row in self._decoder.keep(staying)]
        return ended

    def _next_to_join(self) -> list[_Sequence]:
        joining: list[_Sequence] = []
        requests: list[Request] = []
        while self.waiting and len(self.active) + len(joining) + len(self.waiting[0]) <= self._rows:
            request = self._so_far(self.waiting[0][0])
            if not self._decoder.takes(requests, request):
                break
            requests.append(request)
            joining += self.waiting.popleft()
        return joining

    def _so_far(self, sequence: _Sequence) -> Request:
        request = self._requests[sequence.request]
        return replace(request, prompt=(*request.prompt, *sequence.response)) if sequence.response else request

    def _extend(self, sequence: _Sequence, tokens: list[int], logprobs: list[float]) -> None:
        """What the device drew after the sequence's end is dropped."""
        response, before = sequence.response, len(sequence.response)
        response += tokens
        may_stop = self._has_stop(response, before, len(response))
        for length, token in enumerate(tokens, before + 1):
            if token in self._eos_ids:
                sequence.stop_reason = "eos"
            elif may_stop and self._has_stop(response, length - 1, length):
                sequence.stop_reason = "stop"
            elif length == self._sampling.max_new_tokens:
                sequence.stop_reason = "length"
            if sequence.stop_reason:
                del response[length:]
                break
        kept = logprobs[: len(response) - before]
        if not math.isfinite(sum(kept)):
            raise RunError("the model's logits are not finite")
        sequence.logprobs += kept

    def _has_stop(self, response: list[int], start: int, end: int) -> bool:
        """Whether a stop string ends in these tokens."""
        if not (stops := self._sampling.stop):
            return False
        context = max(len(stop.encode()) for stop in stops) + _TOKENS_OF_CONTEXT - 1
        tail = self._decode(response[max(0, start - context) : end])
        return any(stop in tail for stop in stops)


def _records(request: Request, group: list[_Sequence], sampling: Sampling, version: int) -> list[Rollout]:
    ends = [(each.response, each.logprobs, each.stop_reason) for each in group if each.stop_reason]
    return request.rollouts(ends, sampling, version)
