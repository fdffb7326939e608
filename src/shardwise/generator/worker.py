"""One generator replica, as the driver sees it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import transformers

from shardwise import device
from shardwise.adapters.huggingface import compute_buffers
from shardwise.adapters.module import materialise
from shardwise.data.rollout import Request, Rollout, Sampling
from shardwise.errors import RunError
from shardwise.generator.builtin import BuiltinEngine
from shardwise.generator.settings import GeneratorSetup
from shardwise.memory import Holder
from shardwise.model.build import on_meta
from shardwise.sync.subscriber import Subscriber


class GeneratorWorker:
    """It never reads the weight files: a fresh start and a resume both begin with a pull."""

    memory_remainder = ("the KV cache and activations", "generator.batch, rollout.max_new_tokens")

    def __init__(self, setup: GeneratorSetup) -> None:
        self._setup, on = setup, device.select(setup.device)
        self._model = on_meta(setup.model_folder, device.compute_dtype(setup.dtype, on)).requires_grad_(False)
        materialise(self._model, on)
        compute_buffers(self._model)
        self._engine = BuiltinEngine(self._model, setup.generator.batch, self._decode)
        self._subscriber: Subscriber | None = None

    def subscribe(self, address: str, budget: int) -> None:
        self._subscriber = Subscriber(self._model, address, budget=budget, name=self._setup.name)

    def pull(self, version: int, timeout: float) -> int:
        assert self._subscriber
        return self._subscriber.pull(version, exact=True, timeout=timeout).bytes

    def generate(self, requests: list[Request], sampling: Sampling, version: int) -> list[list[Rollout]]:
        held = self._subscriber.version if self._subscriber else None
        if held != version:
            raise RunError(f"{self._setup.name} was asked to sample from version {version}, but holds {held}")
        return self._engine.generate(requests, sampling, version)

    def memory_holders(self) -> list[Holder]:
        nbytes = sum(parameter.nbytes for parameter in self._model.parameters())
        return [Holder("weights", self._model.device.type, nbytes, "model.dtype=bfloat16")]

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    @cached_property
    def _tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self._setup.model_folder, trust_remote_code=False)
