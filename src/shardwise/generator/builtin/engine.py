"""The model's life in the built-in engine: made empty, filled by pulls, freed and woken."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
import transformers

from shardwise import device
from shardwise.adapters.huggingface import compute_buffers
from shardwise.adapters.module import materialise
from shardwise.data.rollout import Request, Sampling
from shardwise.generator.builtin.decoders import Decoder, PaddedDecoder, SlotDecoder
from shardwise.generator.builtin.scheduler import sample
from shardwise.generator.connection import Connection
from shardwise.generator.engine import Finished
from shardwise.generator.settings import BUILTIN_BATCH, GeneratorSetup, Pulled
from shardwise.memory import Holder
from shardwise.model import packed
from shardwise.model.build import on_meta
from shardwise.model.lora import Adapters, load_base
from shardwise.model.vision import Vision
from shardwise.sync.subscriber import Subscriber


class BuiltinEngine:
    def __init__(self, setup: GeneratorSetup) -> None:
        self._setup, self._on = setup, device.select(setup.devices[0])
        self._dtype = device.compute_dtype(setup.model.dtype, self._on)
        self._model = on_meta(setup.model.path, self._dtype)
        self._adapters = Adapters(self._model, setup.lora, self._dtype) if setup.lora.rank else None
        if setup.from_files:
            self._model = type(self._model).from_pretrained(setup.model.path, dtype=self._dtype).to(self._on)
        materialise(self._model.requires_grad_(False), self._on)
        compute_buffers(self._model)
        self._load_base()
        self._vision = Vision(setup.model.path, setup.model.image_options)
        self._freed: list[tuple[torch.UntypedStorage, int]] = []
        synced = self._adapters or self._model
        self._connection = Connection(lambda at: Subscriber(synced, at, budget=setup.budget, name=setup.name))

    def pull(self, address: str, version: int, timeout: float) -> Pulled:
        return self._connection.pull(address, version, timeout)

    def disconnect(self) -> None:
        self._connection.close()

    def generate(self, requests: Sequence[Request], sampling: Sampling, version: int) -> Iterator[Finished]:
        decoder: Decoder = SlotDecoder(self._model, self._vision) if self._packs else PaddedDecoder(self._model)
        return sample(decoder, requests, sampling, version, self._setup.generator.batch or BUILTIN_BATCH, self._decode)

    def sleep(self) -> None:
        for parameter in self._model.parameters():
            if nbytes := (storage := parameter.untyped_storage()).nbytes():
                self._freed.append((storage, nbytes))
                storage.resize_(0)
        device.return_freed_memory()

    def wake_weights(self) -> None:
        if self._freed:
            for storage, nbytes in self._freed:
                storage.resize_(nbytes)
            self._load_base()
            self._freed = []

    def wake_cache(self) -> None:
        """The cache lives only during `generate`."""

    def memory_holders(self) -> list[Holder]:
        nbytes = sum(parameter.nbytes for parameter in self._model.parameters())
        return [Holder("weights", self._on.type, nbytes, "model.dtype=bfloat16")]

    def _load_base(self) -> None:
        if self._adapters:
            load_base(self._model, self._setup.model.path, self._setup.budget)

    @cached_property
    def _packs(self) -> bool:
        return self._setup.model.packing and packed.switch_on(self._model, self._on, self._dtype) is None

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    @cached_property
    def _tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self._setup.model.path, trust_remote_code=False)
