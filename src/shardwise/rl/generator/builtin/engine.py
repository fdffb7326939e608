"""The model's life in the built-in engine: made empty, filled by pulls, freed and woken."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from shardwise.base.memory import MemoryUse
from shardwise.rl.generator.builtin.padded_decoder import PaddedDecoder
from shardwise.rl.generator.builtin.scheduler import Decoder, sample
from shardwise.rl.generator.builtin.slot_decoder import SlotDecoder
from shardwise.rl.generator.engine import Finished
from shardwise.rl.generator.settings import BUILTIN_BATCH, BUILTIN_BATCH_ON_AN_ACCELERATOR, GeneratorSetup
from shardwise.rl.model import norms, packed
from shardwise.rl.model.build import on_meta
from shardwise.rl.model.lora import Adapters, load_base
from shardwise.rl.model.parking import Parking
from shardwise.rl.model.rotary import Rotary
from shardwise.rl.model.vision import Vision
from shardwise.rl.records.rollout import Request, Sampling
from shardwise.weights import device
from shardwise.weights.adapters.huggingface import compute_buffers
from shardwise.weights.adapters.module import materialise
from shardwise.weights.sync.connection import Connection, Pulled
from shardwise.weights.sync.subscriber import Subscriber

_TOKENS_A_READ = 8  # on an accelerator; a CPU has nothing to wait for, and would pay for rows that have ended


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
        if self._adapters:
            load_base(self._model, setup.model.path, setup.budget)
        self._vision = Vision(setup.model.path, setup.model.image_options)
        self._freed: list[tuple[torch.UntypedStorage, int]] = []
        self._base = Parking("host", Path())
        self._synced = self._adapters or self._model
        self._connection = Connection(
            lambda at: Subscriber(self._synced, at, budget=setup.budget, transport=setup.transport, name=setup.name)
        )
        self.decoder: Decoder | None = None  # made for the first request, as its trials need the weights

    def pull(self, address: str, version: int, timeout: float) -> Pulled:
        return self._connection.pull(address, version, timeout)

    def disconnect(self) -> None:
        self._connection.close()

    def generate(self, requests: Sequence[Request], sampling: Sampling, version: int) -> Iterator[Finished]:
        self.decoder = self.decoder or self._choose_decoder()
        on_accelerator = self._on != device.HOST
        sized_by_memory = on_accelerator and isinstance(self.decoder, SlotDecoder)
        rows = self._setup.generator.batch or (BUILTIN_BATCH_ON_AN_ACCELERATOR if sized_by_memory else BUILTIN_BATCH)
        tokens_a_read = _TOKENS_A_READ if on_accelerator else 1
        return sample(self.decoder, requests, sampling, version, rows, self._decode, tokens_a_read)

    def sleep(self) -> None:
        """What a pull brings is dropped. LoRA's base, which none does, waits on the host."""
        self._connection.suspend()
        if self.decoder:
            self.decoder.release()
        for parameter in self._synced.parameters():
            if nbytes := (storage := parameter.untyped_storage()).nbytes():
                self._freed.append((storage, nbytes))
                storage.resize_(0)
        if self._adapters and self._on != device.HOST:
            self._base.park(each for each in self._model.parameters() if each.untyped_storage().nbytes())
        device.return_freed_memory()

    def wake_weights(self) -> None:
        self._base.unpark()
        for storage, nbytes in self._freed:
            storage.resize_(nbytes)
        self._freed = []

    def wake_cache(self) -> None:
        """`generate` makes the slots, as it knows how many it needs."""

    def memory_holders(self) -> list[MemoryUse]:
        nbytes = sum(parameter.nbytes for parameter in self._model.parameters())
        holders = [MemoryUse("weights", self._on.type, nbytes, "model.dtype=bfloat16")]
        if isinstance(self.decoder, SlotDecoder) and self.decoder.slots:
            remedy = "generator.batch, rollout.max_new_tokens"
            holders.append(MemoryUse("slots for keys and values", self._on.type, self.decoder.slots.nbytes, remedy))
        return holders

    def _choose_decoder(self) -> Decoder:
        setup, rotary = self._setup, Rotary(self._model)
        norms.fuse(self._model, self._on, self._dtype)
        if setup.model.packing and packed.switch_on(self._model, self._on, self._dtype) is None:
            return SlotDecoder(self._model, self._vision, rotary, memory=setup.memory, longest=setup.longest)
        return PaddedDecoder(self._model, rotary)

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    @cached_property
    def _tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self._setup.model.path, trust_remote_code=False)
