"""A worker that scores samples with plain transformers: `from_pretrained`, and one unpadded sample at a time."""

import inspect
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from shardwise.base import memory
from shardwise.base.sizes import format_bytes
from shardwise.rl.data.images import decode
from shardwise.rl.model.build import auto_class, on_meta
from shardwise.rl.model.files import read_config
from shardwise.rl.model.settings import ModelSettings
from shardwise.rl.model.vision import Vision
from shardwise.rl.records.arrays import Reals
from shardwise.rl.records.datum import Datum
from shardwise.rl.records.requests import Sampling
from shardwise.weights import device

_HEADROOM = 1.2  # over the weights, for one sample's activations and logits


class JudgeSetup(msgspec.Struct, frozen=True):
    model: ModelSettings  # whose path is a folder
    device: int
    sampling: Sampling


class Judgement(msgspec.Struct, frozen=True):
    logprobs: list[Reals] = []  # of each datum's tokens that have a weight
    obstacle: str | None = None  # why there are none


class Judge:
    def __init__(self, setup: JudgeSetup) -> None:
        self._folder, self._on = Path(setup.model.path), device.select(setup.device)
        self._dtype = device.compute_dtype(setup.model.dtype, self._on)
        self._vision = Vision(self._folder, setup.model.image_options)
        self._image_options, self._sampling = setup.model.image_options, setup.sampling

    def judge(self, data: list[Datum]) -> Judgement:
        needed = int(_HEADROOM * sum(each.nbytes for each in on_meta(self._folder, self._dtype).parameters()))
        for place in dict.fromkeys([self._on, device.HOST]):  # it is loaded on the host, and then moved
            if needed > (free := device.free_bytes(place)):
                sizes = f"about {format_bytes(needed)}, and {place} has {format_bytes(free)} free"
                return Judgement(obstacle=f"the model is too large for one process: it needs {sizes}")
        try:
            config = read_config(self._folder, dequantise=True)
            options = {"config": config, "dtype": self._dtype, "trust_remote_code": False}
            model = auto_class(config).from_pretrained(self._folder, **options).to(self._on)
            # Shortest first: with dynamic scaling, a rotary embedding remembers the longest sample that it has seen.
            scored = {datum: self._logprobs(model, datum) for datum in sorted(data, key=len)}
            return Judgement([scored[datum] for datum in data])
        except (MemoryError, RuntimeError) as error:
            if not memory.is_exhausted(error):
                raise
            return Judgement(obstacle=f"the model is too large for one process: {self._on} ran out of memory")

    @torch.no_grad()
    def _logprobs(self, model: Any, datum: Datum) -> Reals:
        sampling, tokens = self._sampling, torch.tensor(datum.tokens, dtype=torch.int64)
        inputs = {"input_ids": tokens[None]}
        if datum.images:
            inputs |= self._image_inputs(model, tokens[None], list(datum.images))
        output = model(**{name: each.to(self._on) for name, each in inputs.items()}, use_cache=False)
        scored = torch.tensor(datum.weights).nonzero()[:, 0]
        logits = output.logits[0, scored - 1, : sampling.vocabulary].float().cpu() / sampling.temperature
        logits[:, list(sampling.banned)] = -torch.inf
        logprobs: Reals = logits.log_softmax(-1).gather(1, tokens[scored, None])[:, 0].numpy()
        return logprobs

    def _image_inputs(self, model: Any, tokens: Tensor, images: list[bytes]) -> dict[str, Tensor]:
        """The pixels, and the marks by which the model itself places and masks the images' tokens."""
        processor = self._vision.processor.image_processor
        pixels = processor([list(map(decode, images))], return_tensors="pt", **self._image_options)
        taken = inspect.signature(model.forward).parameters
        inputs = {name: each for name, each in pixels.items() if name in taken}
        for name in ("mm_token_type_ids", "token_type_ids"):
            if name in taken:
                inputs[name] = (tokens == model.config.image_token_id).long()
        return inputs
