"""Ask an engine, a decoder or a generator's worker for replies, in this process, and judge them."""

import asyncio
from typing import NamedTuple

import numpy as np
import torch

from shardwise.rl.generator.builtin.scheduler import Scheduler
from shardwise.rl.generator.messages import Siblings
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.requests import Request
from tests.support import models


class Prompted(NamedTuple):
    """A prompt, with a seed for each of its samples."""

    prompt: tuple[int, ...]
    seeds: tuple[int, ...]
    images: tuple[bytes, ...] = ()


class Sampled(NamedTuple):
    prompt: tuple[int, ...]
    response: tuple[int, ...]
    logprobs: tuple[float, ...]
    stop_reason: str


def requests_of(groups, sampling):
    prompts = [as_ids(group.prompt) for group in groups]
    pairs = zip(prompts, groups, strict=True)
    return [Request(prompt, seed, sampling, group.images) for prompt, group in pairs for seed in group.seeds]


def sampled(request, parts, stop_reason):
    """From anything with `tokens` and `logprobs`: an engine's outputs, or a response's parts."""
    tokens, logprobs = (np.concatenate([getattr(part, name) for part in parts]) for name in ("tokens", "logprobs"))
    return Sampled(tuple(request.prompt.tolist()), tuple(tokens.tolist()), tuple(logprobs.tolist()), stop_reason)


def finish(engine, count):
    """Step until so many replies have ended. Returns their outputs by id."""
    outputs = {}
    while len(outputs) < count:
        outputs |= {output.id: output for output in engine.step()}
    return outputs


def serve(engine, requests, turn=None):
    """A `Sampled` for each request, from an engine or a scheduler."""
    for id, request in enumerate(requests):
        engine.add(id, request, turn=turn)
    outputs = finish(engine, len(requests))
    return [sampled(request, [outputs[id]], outputs[id].stop_reason) for id, request in enumerate(requests)]


def from_engine(engine, groups, sampling):
    return serve(engine, requests_of(groups, sampling))


def from_decoder(decoder, groups, sampling, rows=64, tokens_a_read=1):
    return from_engine(Scheduler(decoder, models.tokenizer(), rows, tokens_a_read), groups, sampling)


def from_worker(worker, groups, sampling):
    requests, ended = requests_of(groups, sampling), {}

    async def listen():
        async for news in worker.serve():
            ended.update(news.ended)
            if len(ended) == len(requests):
                return

    worker.add([Siblings(request, {id: request.seed}) for id, request in enumerate(requests)])
    worker.resume()
    asyncio.run(listen())
    return [sampled(request, ended[id].parts, ended[id].stop_reason) for id, request in enumerate(requests)]


@torch.no_grad()
def logprobs_by(model, context, tokens, sampling):
    """What plain transformers gives each of `tokens`, after `context` and those before it."""
    tokens = list(map(int, tokens))
    logits = model(torch.tensor([[*map(int, context), *tokens]])).logits[
        0, len(context) - 1 : -1, : sampling.vocabulary
    ]
    logits[:, list(sampling.banned)] = -torch.inf
    return (logits / (sampling.temperature or 1)).log_softmax(1)[range(len(tokens)), tokens].tolist()
