"""The decoding loop: a prompt is read once for its samples, a finished row leaves, and another takes its place."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from shardwise.data.rollout import Request, Rollout, Sampling, StopReason
from shardwise.errors import RunError
from shardwise.generator.builtin.decoders import Decoder
from shardwise.generator.builtin.sampling import draw, likeliest_only
from shardwise.generator.engine import Finished
from shardwise.rl.distribution import log_distribution

_TOKENS_OF_CONTEXT = 4  # how a token decodes can depend on those before it

Decode = Callable[[Sequence[int]], str]


@dataclass
class _Sequence:
    request: int
    stream: np.random.Generator
    response: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stop_reason: StopReason | None = None


@torch.inference_mode()
def sample(
    decoder: Decoder, requests: Sequence[Request], sampling: Sampling, version: int, most_rows: int, decode: Decode
) -> Iterator[Finished]:
    groups = [[_Sequence(at, np.random.default_rng(seed)) for seed in each.seeds] for at, each in enumerate(requests)]
    # Alike lengths together. A group that is larger than the batch goes in parts.
    ordered = sorted(groups, key=lambda group: len(requests[group[0].request].prompt))
    waiting = deque(group[at : at + most_rows] for group in ordered for at in range(0, len(group), most_rows))
    active: list[_Sequence] = []
    logits: list[torch.Tensor] = []
    while waiting or active:
        joining: list[_Sequence] = []
        while waiting and len(active) + len(joining) + len(waiting[0]) <= most_rows:
            if not decoder.takes([requests[each.request] for each in joining], requests[waiting[0][0].request]):
                break
            joining += waiting.popleft()
        if joining:
            logits.append(decoder.admit([requests[each.request] for each in joining]))
            active += joining
            continue
        chosen = _extend(active, torch.cat(logits) if logits[1:] else logits[0], sampling, decode)
        for at in dict.fromkeys(each.request for each in active if each.stop_reason):
            if all(each.stop_reason for each in groups[at]):
                yield at, _records(requests[at], groups[at], sampling, version)
        kept = decoder.keep([row for row, each in enumerate(active) if not each.stop_reason])
        active = [active[row] for row in kept]
        logits = [decoder.advance(chosen[kept])] if active else []


def _extend(active: list[_Sequence], logits: torch.Tensor, sampling: Sampling, decode: Decode) -> torch.Tensor:
    logprobs = log_distribution(logits, sampling.temperature, sampling.vocabulary, sampling.banned)
    if sampling.temperature:
        logprobs = likeliest_only(logprobs, sampling.top_k, sampling.top_p)
    chosen = draw(logprobs, [each.stream for each in active]) if sampling.temperature else logprobs.argmax(1)
    picked = logprobs.gather(1, chosen[:, None])[:, 0]
    if not picked.isfinite().all():
        raise RunError("the model's logits are not finite")
    for sequence, token, logprob in zip(active, chosen.tolist(), picked.tolist(), strict=True):
        sequence.response.append(token)
        sequence.logprobs.append(logprob)
        sequence.stop_reason = _stop_reason(sequence.response, sampling, decode)
    return chosen


def _stop_reason(response: list[int], sampling: Sampling, decode: Decode) -> StopReason | None:
    if response[-1] in sampling.eos_ids:
        return "eos"
    if sampling.stop:
        tail = decode(response[-max(len(stop.encode()) for stop in sampling.stop) - _TOKENS_OF_CONTEXT :])
        if any(stop in tail for stop in sampling.stop):
            return "stop"
    return "length" if len(response) == sampling.max_new_tokens else None


def _records(request: Request, group: list[_Sequence], sampling: Sampling, version: int) -> list[Rollout]:
    ends = [(each.response, each.logprobs, each.stop_reason) for each in group if each.stop_reason]
    return request.rollouts(ends, sampling, version)
